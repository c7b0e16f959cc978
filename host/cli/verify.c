/* `loader verify`. */
#include "report.h"

#include <string.h>

static int print_success(const cli_run *run, json_t *report) {
    int64_t checksums = cli_int_at(report, "checksums");
    if (!json_is_true(json_object_get(report, "ok")))
        return CLI_DONE;
    printf("Verified %s: %s, %s\n  No NaN or infinity\n", cli_format("%s", run->operands[0]).text,
           cli_plural(cli_int_at(report, "tensors"), "tensor").text,
           ldr_size_text((uint64_t)cli_int_at(report, "bytes")).text);
    if (checksums > 0)
        printf("  %s matched\n", cli_plural(checksums, "stored checksum").text);
    else
        puts("  No checksums are stored, so changed values would go unnoticed");
    return CLI_DONE;
}

/* What the finding's sentence does not name itself, to go before it. */
static cli_text subject(const json_t *finding) {
    static const char *const keys[] = {"file", "name"};
    cli_text text = {""};
    for (size_t i = 0; i < CLI_COUNT(keys); i++)
        if (!strstr(cli_text_at(finding, "problem"), cli_text_at(finding, keys[i])))
            cli_append(&text, "%s: ", cli_text_at(finding, keys[i]));
    return text;
}

static int print_findings(const cli_run *run, const ldr_info *info) {
    json_t *report = cli_tree(info);
    if (!report)
        return cli_out_of_memory();
    const json_t *findings = json_object_get(report, "findings");
    for (size_t i = 0; i < json_array_size(findings); i++) {
        const json_t *finding = json_array_get(findings, i);
        cli_message("error", "%s%s", subject(finding).text, cli_text_at(finding, "problem"));
    }
    cli_message("error", "%s failed verification: %s in %s", run->operands[0],
                cli_plural((int64_t)json_array_size(findings), "problem").text,
                cli_plural(cli_int_at(report, "tensors"), "tensor").text);
    json_decref(report);
    return CLI_FAILED;
}

/* The call first opens the model, where nothing would answer a deferred signal. */
static bool show_progress(void *context, uint64_t done, uint64_t total) {
    cli_defer_signals(true);
    return cli_progress(context, done, total);
}

int cli_verify(const cli_run *run) {
    ldr_error error;
    ldr_info *report = NULL;
    cli_progress_begin(run, "Verifying");
    cli_defer_signals(false);
    ldr_verify(run->operands[0], run->options, show_progress, NULL, &report, &error);
    cli_progress_end();
    if (!report)
        return cli_fail(&error);
    int status = cli_report(run, report, print_success);
    if (!ldr_info_int(report, "ok", 0))
        status = print_findings(run, report);
    ldr_info_free(report);
    return status;
}
