/* `loader plugins new`. */
#include "report.h"

#include <ctype.h>
#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Names and contents in turn, up to a NULL; made from sdk/template at build time. */
extern const char *const cli_template_files[];

static const char placeholder[] = "my-family";
static const char *const subfolders[] = {"include", "include/loader"};

enum { LONGEST_NAME = 64 };

typedef struct project {
    const char *folder, *name;
} project;

static bool is_valid_name(const char *name) {
    for (const char *letter = name; *letter; letter++)
        if (!isalnum((unsigned char)*letter) && (letter == name || !strchr("-_", *letter)))
            return false;
    return *name && strlen(name) <= LONGEST_NAME;
}

static cli_text path_in(const project *made, const char *file) {
    size_t length = strlen(placeholder);
    if (strncmp(file, placeholder, length) == 0)
        return cli_format("%s/%s%s", made->folder, made->name, file + length);
    return cli_format("%s/%s", made->folder, file);
}

static bool write_file(const char *path, const char *text, const char *name) {
    FILE *file = fopen(path, "wx");
    if (!file)
        return false;
    for (const char *found; (found = strstr(text, placeholder)); text = found + strlen(placeholder))
        fprintf(file, "%.*s%s", (int)(found - text), text, name);
    fputs(text, file);
    bool failed = ferror(file);
    return fclose(file) == 0 && !failed;
}

static bool write_project(const project *made) {
    for (size_t i = 0; i < CLI_COUNT(subfolders); i++)
        if (mkdir(path_in(made, subfolders[i]).text, 0777) != 0)
            return false;
    for (const char *const *file = cli_template_files; *file; file += 2)
        if (!write_file(path_in(made, file[0]).text, file[1], made->name))
            return false;
    return true;
}

static void remove_project(const project *made) {
    for (const char *const *file = cli_template_files; *file; file += 2)
        unlink(path_in(made, file[0]).text);
    for (size_t i = CLI_COUNT(subfolders); i-- > 0;)
        rmdir(path_in(made, subfolders[i]).text);
    rmdir(made->folder);
}

static int print_json(const project *made) {
    json_t *report = json_pack("{ssssss}", "name", made->name, "folder", made->folder, "source",
                               path_in(made, "my-family.c").text);
    if (!report)
        return cli_out_of_memory();
    json_dumpf(report, stdout, 0);
    putchar('\n');
    json_decref(report);
    return CLI_DONE;
}

int cli_plugins_new(const cli_run *run) {
    cli_text folder = cli_format("%s", run->operands[0]);
    if (strcmp(folder.text, run->operands[0]) != 0 ||
        strlen(folder.text) > sizeof folder.text - 2 * LONGEST_NAME)
        return cli_usage_error("%s is too long, or holds control characters", folder.text);
    for (size_t end = strlen(folder.text); end > 1 && folder.text[end - 1] == '/'; end--)
        folder.text[end - 1] = '\0';
    const char *slash = strrchr(folder.text, '/');
    project made = {folder.text, slash ? slash + 1 : folder.text};
    if (!is_valid_name(made.name))
        return cli_usage_error(
            "\"%s\" cannot name a plugin: use up to %d letters, digits, - and _, "
            "and start with a letter or a digit",
            made.name, LONGEST_NAME);

    if (mkdir(made.folder, 0777) != 0) {
        cli_message("error", "cannot create the folder %s: %s", made.folder,
                    errno == EEXIST ? "it exists; choose another name" : strerror(errno));
        return CLI_FAILED;
    }
    if (!write_project(&made)) {
        cli_message("error", "cannot write to %s: %s", made.folder, strerror(errno));
        remove_project(&made);
        return CLI_FAILED;
    }
    if (run->json)
        return print_json(&made);
    printf("Wrote %s. Edit its tables, then:\n\n  cd %s\n"
           "  cc -shared -fPIC -fvisibility=hidden -Wl,-z,defs -Iinclude %s.c -o %s.so\n"
           "  loader plugins check ./%s.so [MODEL]\n",
           path_in(&made, "my-family.c").text, made.folder, made.name, made.name, made.name);
    return CLI_DONE;
}
