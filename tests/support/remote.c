#include "tests/support/remote.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool is_outside_setting(const char *entry) {
    const char *name = text_of("%.*s", (int)strcspn(entry, "="), entry);
    return !strncmp(name, "HF_", 3) || !strncmp(name, "HUGGING", 7) || !strncmp(name, "AWS_", 4) ||
           !strncmp(name, "TRANSFORMERS_", 13) || !strcmp(name, "XDG_CACHE_HOME") ||
           strcasestr(name, "_proxy");
}

origin *start_services(origin_hook *hook) {
    for (size_t i = 0; environ[i];) {
        if (is_outside_setting(environ[i]))
            unsetenv(text_of("%.*s", (int)strcspn(environ[i], "="), environ[i]));
        else
            i++;
    }
    char here[4096];
    ck_assert(getcwd(here, sizeof here));
    origin *server = start_origin("127.0.0.1", hook, true);
    setenv("HOME", text_of("%s/home", here), 1);
    setenv("HF_ENDPOINT", text_of("%s/hub", server->url), 1);
    setenv("AWS_ENDPOINT_URL", text_of("%s/s3", server->url), 1);
    setenv("LOADER_HTTP_TIMEOUT", "2", 1);
    return server;
}

const char *url_of(const origin *server, int kind, const char *path) {
    if (kind == BY_HTTP)
        return text_of("%s/%s", server->url, path);
    return text_of(kind == BY_HUB ? "hf://org/%s" : "s3://%s", path);
}

void write_larger_model(const char *folder, uint64_t seed) {
    ck_assert(write_model(
        folder, &(test_model){8, 256, 8, 4, 32, 768, 400, LDR_BF16, false, false, 3, seed}));
}

bool asks_for_weights(const origin_exchange *exchange) {
    return exchange->ranged && exchange->last - exchange->first > 65536;
}

void assert_loads_as(const char *url, const char *path, const char *settings) {
    assert_same_weights(load_on_host(path, settings), load_on_host(url, settings));
}

ldr_status load_status(const char *url, const char *settings) {
    ldr_weights *weights = NULL;
    ldr_status status = try_load(url, settings, &weights);
    ldr_weights_free(weights);
    return status;
}
