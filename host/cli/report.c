#include "report.h"

#include <ctype.h>
#include <inttypes.h>

json_t *cli_tree(const ldr_info *info) {
    return json_loads(ldr_info_json(info), JSON_ALLOW_NUL, NULL);
}

int cli_report(const cli_run *run, const ldr_info *info, cli_printer print) {
    if (run->json) {
        printf("%s\n", ldr_info_json(info));
        return CLI_DONE;
    }
    json_t *report = cli_tree(info);
    int status = report ? print(run, report) : cli_out_of_memory();
    json_decref(report);
    return status;
}

int64_t cli_int_at(const json_t *object, const char *key) {
    return json_integer_value(json_object_get(object, key));
}

double cli_real_at(const json_t *object, const char *key) {
    return json_number_value(json_object_get(object, key));
}

const char *cli_text_at(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static cli_text architecture(const json_t *report) {
    const json_t *model = json_object_get(report, "model");
    cli_text text = cli_format("%s", cli_text_at(report, "plugin"));
    cli_append(&text, ": %s, hidden %" PRId64 ", %s",
               cli_plural(cli_int_at(model, "layers"), "layer").text, cli_int_at(model, "hidden"),
               cli_plural(cli_int_at(model, "heads"), "head").text);
    if (cli_int_at(model, "kv_heads") != cli_int_at(model, "heads"))
        cli_append(&text, " (%" PRId64 " kv)", cli_int_at(model, "kv_heads"));
    cli_append(&text, ", vocabulary %" PRId64, cli_int_at(model, "vocab"));
    return text;
}

/* As --dtype spells it: "F16" is "fp16". */
static cli_text dtype_name(const char *stored) {
    cli_text name = stored[0] == 'F' ? cli_format("fp%s", stored + 1) : cli_format("%s", stored);
    for (char *letter = name.text; *letter; letter++)
        *letter = (char)tolower((unsigned char)*letter);
    return name;
}

cli_text cli_dtypes(const json_t *report, bool counted) {
    json_t *dtypes = json_object_get(report, "dtypes"), *count;
    const char *dtype;
    cli_text text = {""};
    json_object_foreach(dtypes, dtype, count) {
        cli_append(&text, "%s", *text.text ? ", " : "");
        if (counted)
            cli_append(&text, "%" JSON_INTEGER_FORMAT " ", json_integer_value(count));
        cli_append(&text, "%s", dtype_name(dtype).text);
    }
    return *text.text ? text : cli_format("none");
}

static cli_text tensors(const json_t *report) {
    const char *format = cli_text_at(report, "format");
    cli_text text = cli_dtypes(report, true);
    cli_append(&text, ", %s layout", cli_text_at(report, "layout"));
    if (*format)
        cli_append(&text, ", from %s", format);
    return text;
}

void cli_describe_model(const json_t *report, cli_table *table) {
    int64_t tp = cli_int_at(report, "tp"), pp = cli_int_at(report, "pp");
    if (json_is_object(json_object_get(report, "model"))) {
        cli_cell(table, "Model");
        cli_cell(table, "%s", architecture(report).text);
    }
    cli_cell(table, "Tensors");
    cli_cell(table, "%s", tensors(report).text);
    if (tp * pp > 1) {
        bool one = json_is_integer(json_object_get(report, "rank"));
        int64_t ep = cli_int_at(report, "ep");
        cli_cell(table, "Ranks");
        cli_cell(table, "%s %" PRId64 ", at tp %" PRId64 "%s and pp %" PRId64, one ? "rank" : "all",
                 one ? cli_int_at(report, "rank") : tp * pp, tp,
                 ep > 1 ? cli_format(", ep %" PRId64, ep).text : "", pp);
    }
}

cli_text cli_device_name(const json_t *device) {
    if (json_is_integer(json_object_get(device, "id")))
        return cli_format("cuda:%" PRId64, cli_int_at(device, "id"));
    return cli_format("%s", cli_text_at(device, "id"));
}

static cli_text span(const char *thing, int64_t first, int64_t last) {
    if (first == last)
        return cli_format("%s %" PRId64, thing, first);
    return cli_format("%ss %" PRId64 "-%" PRId64, thing, first, last);
}

cli_text cli_device_contents(const json_t *report, const json_t *device) {
    const json_t *ranks = json_object_get(device, "ranks");
    bool layered = json_is_integer(json_object_get(device, "first_layer"));
    bool split = cli_int_at(report, "tp") * cli_int_at(report, "pp") > 1;
    bool ends = json_is_true(json_object_get(device, "ends")) && !split;
    cli_text text = {""};
    if (cli_int_at(device, "tensors") == 0)
        return cli_format("unused");
    if (split && json_array_size(ranks) > 0) {
        text = span("rank", json_integer_value(json_array_get(ranks, 0)),
                    json_integer_value(json_array_get(ranks, json_array_size(ranks) - 1)));
        cli_append(&text, ": ");
    }
    if (layered) {
        cli_text layers =
            span("layer", cli_int_at(device, "first_layer"), cli_int_at(device, "last_layer"));
        cli_append(&text, "%s%s", layers.text, ends ? ", " : "");
    }
    if (ends)
        cli_append(&text, "embedding, head");
    if (!layered && !ends)
        cli_append(&text, "%s", cli_plural(cli_int_at(device, "tensors"), "tensor").text);
    return text;
}
