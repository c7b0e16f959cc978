#include "host/storage/remote/curl.h"

#include <dlfcn.h>
#include <pthread.h>

ldr_curl_functions ldr_curl;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool loaded;

static ldr_status unusable(const char *why, ldr_error *error) {
    return ldr_fail(error, LDR_ERROR_IO,
                    "URLs need libcurl 7.78 or later (%s). Install it, as with `apt install "
                    "libcurl4`",
                    why);
}

static ldr_status bind_functions(void *library, ldr_error *error) {
#define BIND(name)                                                   \
    if (!(*(void **)&ldr_curl.name = dlsym(library, "curl_" #name))) \
        return unusable("curl_" #name " is missing", error);
    LDR_CURL_FUNCTIONS(BIND)
#undef BIND
    const curl_version_info_data *version = ldr_curl.version_info(CURLVERSION_NOW);
    if (version->version_num < CURL_VERSION_BITS(7, 78, 0))
        return unusable(version->version, error);
    CURLcode result = ldr_curl.global_init(CURL_GLOBAL_DEFAULT);
    return result == CURLE_OK ? LDR_OK : unusable(ldr_curl.easy_strerror(result), error);
}

ldr_status ldr_curl_load(ldr_error *error) {
    ldr_status status = LDR_OK;
    pthread_mutex_lock(&lock);
    if (!loaded) {
        void *library = dlopen("libcurl.so.4", RTLD_NOW | RTLD_LOCAL);
        status = library ? bind_functions(library, error) : unusable(dlerror(), error);
        loaded = status == LDR_OK;
    }
    pthread_mutex_unlock(&lock);
    return status;
}
