/* One request of a fetch. It checks that the reply is the right part of the right version before it
 * delivers a byte. */
#ifndef LDR_STORAGE_REMOTE_ATTEMPT_H
#define LDR_STORAGE_REMOTE_ATTEMPT_H

#include "host/storage/remote/fetch.h"

typedef enum ldr_verdict {
    LDR_UNJUDGED,
    LDR_ACCEPTED,
    LDR_REFUSED, /* the status is not one of success */
    LDR_WRONG_RANGE,
    LDR_OVERRAN, /* the body was longer than its range, so what it delivered may be wrong */
    LDR_CHANGED,
    LDR_ENCODED,
    LDR_TOO_LARGE,
    LDR_NO_MEMORY
} ldr_verdict;

typedef struct ldr_attempt {
    ldr_fetch *fetch;
    ldr_client *client;
    CURL *easy;
    struct curl_slist *headers;
    ldr_address request;
    bool at_home;    /* it goes to the service's own origin, with its credentials */
    bool remembered; /* it goes where an earlier request was redirected to */
    bool without_ca_file;
    bool paused;    /* until a window wants more than has arrived */
    uint64_t asked; /* the first byte */

    ldr_reply reply;
    ldr_verdict verdict;
    uint64_t position, limit;   /* in the file, of the body's next byte and of its end */
    uint64_t heard_at, unheard; /* when enough last arrived, and the bytes since */
    char refusal[2048];         /* the start of a refusal's body */
} ldr_attempt;

/* Sets fetch->attempt, which is to be ended after a failure too. */
ldr_status ldr_attempt_start(ldr_client *client, ldr_fetch *fetch, ldr_error *error);
/* Call it when libcurl has finished the request. */
void ldr_attempt_conclude(ldr_attempt *attempt, CURLcode result);
void ldr_attempt_end(ldr_fetch *fetch);

#endif
