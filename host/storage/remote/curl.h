/* libcurl, opened when the first URL is used, so that local loads need neither it nor its
 * start-up. */
#ifndef LDR_STORAGE_REMOTE_CURL_H
#define LDR_STORAGE_REMOTE_CURL_H

#include "host/base/error.h"

#define CURL_DISABLE_TYPECHECK
#include <curl/curl.h>

#define LDR_CURL_FUNCTIONS(F) \
    F(global_init)            \
    F(version_info)           \
    F(free)                   \
    F(easy_init)              \
    F(easy_setopt)            \
    F(easy_getinfo)           \
    F(easy_pause)             \
    F(easy_strerror)          \
    F(easy_cleanup)           \
    F(multi_init)             \
    F(multi_setopt)           \
    F(multi_assign)           \
    F(multi_add_handle)       \
    F(multi_remove_handle)    \
    F(multi_socket_action)    \
    F(multi_info_read)        \
    F(multi_cleanup)          \
    F(slist_append)           \
    F(slist_free_all)         \
    F(url)                    \
    F(url_set)                \
    F(url_get)                \
    F(url_cleanup)

typedef struct ldr_curl_functions {
#define LDR_CURL_MEMBER(name) __typeof__(curl_##name) *(name);
    LDR_CURL_FUNCTIONS(LDR_CURL_MEMBER)
#undef LDR_CURL_MEMBER
} ldr_curl_functions;

/* Usable once ldr_curl_load has succeeded. */
extern ldr_curl_functions ldr_curl;

ldr_status ldr_curl_load(ldr_error *error);

#endif
