/* `loader summary`. */
#include "report.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

/* -1 outside the layers, and past the last row. */
static int64_t layer_of(const json_t *row) {
    return json_is_integer(json_object_get(row, "layer")) ? cli_int_at(row, "layer") : -1;
}

/* The row's name, with `label` in place of its layer's number. */
static cli_text relabelled(const json_t *row, const char *label) {
    const char *name = cli_text_at(row, "name");
    cli_text dotted = cli_format(".%s.", name), number = cli_format(".%" PRId64 ".", layer_of(row));
    const char *found = strstr(dotted.text, number.text);
    if (!found)
        return cli_format("%s", name);
    int before = (int)(found - dotted.text);
    return cli_format("%.*s%s%s", before, name, label, name + before + strlen(number.text) - 2);
}

static bool rows_alike(const json_t *one, const json_t *other) {
    static const char *const keys[] = {"type", "params",   "params_per_device",
                                       "mode", "in_sizes", "out_sizes"};
    for (size_t i = 0; i < CLI_COUNT(keys); i++) {
        const json_t *a = json_object_get(one, keys[i]), *b = json_object_get(other, keys[i]);
        if (a != b && !json_equal(a, b))
            return false;
    }
    return strcmp(relabelled(one, "").text, relabelled(other, "").text) == 0;
}

/* How many rows from `first` on belong to its layer. */
static size_t layer_length(const json_t *rows, size_t first) {
    int64_t layer = layer_of(json_array_get(rows, first));
    size_t length = 1;
    while (layer >= 0 && layer_of(json_array_get(rows, first + length)) == layer)
        length++;
    return length;
}

/* How many consecutive layers, from the one at `first` on, are identical. */
static size_t identical_layers(const json_t *rows, size_t first, size_t length) {
    int64_t layer = layer_of(json_array_get(rows, first));
    for (size_t count = 1;; count++) {
        size_t next = first + count * length;
        if (layer < 0 || layer_of(json_array_get(rows, next)) != layer + (int64_t)count ||
            layer_length(rows, next) != length)
            return count;
        for (size_t i = 0; i < length; i++)
            if (!rows_alike(json_array_get(rows, first + i), json_array_get(rows, next + i)))
                return count;
    }
}

static void append_sizes(cli_text *text, const json_t *sizes) {
    if (json_is_integer(sizes)) {
        cli_append(text, "%" JSON_INTEGER_FORMAT, json_integer_value(sizes));
    } else if (json_is_array(sizes)) {
        cli_append(text, "[");
        for (size_t i = 0; i < json_array_size(sizes); i++) {
            cli_append(text, "%s", i > 0 ? ", " : "");
            append_sizes(text, json_array_get(sizes, i));
        }
        cli_append(text, "]");
    } else {
        cli_append(text, "?");
    }
}

static void add_row(cli_table *table, const json_t *row, size_t repeats, bool sized) {
    static const char *const size_keys[] = {"in_sizes", "out_sizes"};
    cli_text name = cli_format("%s", cli_text_at(row, "name")), times = {""};
    if (repeats > 1) {
        int64_t first = layer_of(row), last = first + (int64_t)repeats - 1;
        name = relabelled(row, cli_format("%" PRId64 "-%" PRId64, first, last).text);
        times = cli_format("%zu x ", repeats);
    }
    cli_cell(table, "%s", name.text);
    cli_cell(table, "%s%s", times.text, cli_text_at(row, "type"));
    cli_cell(table, "%s", cli_count(cli_int_at(row, "params")).text);
    cli_cell(table, "%s", cli_count(cli_int_at(row, "params_per_device")).text);
    cli_cell(table, "%s", cli_text_at(row, "mode"));
    for (size_t i = 0; sized && i < CLI_COUNT(size_keys); i++) {
        cli_text sizes = {""};
        append_sizes(&sizes, json_object_get(row, size_keys[i]));
        cli_cell(table, "%s", sizes.text);
    }
}

static bool print_footer(const json_t *report) {
    int64_t total = cli_int_at(report, "total_params");
    int64_t trainable = cli_int_at(report, "trainable_params");
    int64_t per_device = cli_int_at(report, "params_per_device");
    cli_table footer = {.alignment = "rl"};
    cli_cell(&footer, "%s", cli_count(trainable).text);
    cli_cell(&footer, "Trainable params");
    cli_cell(&footer, "%s", cli_count(total - trainable).text);
    cli_cell(&footer, "Non-trainable params");
    cli_cell(&footer, "%s", cli_count(total).text);
    cli_cell(&footer, "Total params");
    if (per_device != total) {
        cli_cell(&footer, "%s", cli_count(per_device).text);
        cli_cell(&footer, "Params on the fullest device");
    }
    cli_cell(&footer, "%s", cli_grouped(cli_real_at(report, "bytes") * 1e-6, 3).text);
    cli_cell(&footer, "Total params size (MB)");
    return cli_print_table(&footer, "", false);
}

static int print_summary(const cli_run *run, json_t *report) {
    static const char *const titles[] = {"Name", "Type",     "Params",   "Params per Device",
                                         "Mode", "In sizes", "Out sizes"};
    const json_t *rows = json_object_get(report, "rows");
    bool sized = ldr_info_text(run->settings, "input_shape", NULL) != NULL;
    bool folding = isatty(STDOUT_FILENO);
    cli_table table = {.alignment = sized ? "llrrlll" : "llrrl"};
    for (size_t i = 0; table.alignment[i] && i < CLI_COUNT(titles); i++)
        cli_cell(&table, "%s", titles[i]);
    for (size_t first = 0; first < json_array_size(rows);) {
        size_t length = layer_length(rows, first);
        size_t repeats = folding ? identical_layers(rows, first, length) : 1;
        for (size_t i = 0; i < length; i++)
            add_row(&table, json_array_get(rows, first + i), repeats, sized);
        first += length * repeats;
    }
    return cli_print_table(&table, "", true) && print_footer(report) ? CLI_DONE : CLI_FAILED;
}

int cli_summary(const cli_run *run) {
    ldr_error error;
    ldr_model *model = NULL;
    ldr_info *summary = NULL;
    if (ldr_open(run->operands[0], run->options, &model, &error) == LDR_OK)
        ldr_summary(model, &summary, &error);
    int status = summary ? cli_report(run, summary, print_summary) : cli_fail(&error);
    ldr_info_free(summary);
    ldr_model_free(model);
    return status;
}
