/* AWS's settings and credentials, from where its own clients take them. No metadata address is ever
 * tried. */
#ifndef LDR_STORAGE_REMOTE_AWS_H
#define LDR_STORAGE_REMOTE_AWS_H

#include "host/storage/remote/remote.h"

typedef struct ldr_aws_settings {
    const char *region;
    const char *endpoint, *sts_endpoint; /* NULL for AWS's own */
    const char *addressing;              /* "auto", "path" or "virtual" */
    const char *ca_file;                 /* may be NULL */
} ldr_aws_settings;

typedef struct ldr_aws_credentials {
    const char *key, *secret; /* NULL for anonymous requests */
    const char *token;        /* NULL unless they are temporary */
} ldr_aws_credentials;

ldr_status ldr_aws_read_settings(ldr_arena *arena, ldr_aws_settings *settings, ldr_error *error);
/* Reads them afresh at each call. A web identity takes a request, which uses the site's remote. */
ldr_status ldr_aws_read_credentials(ldr_arena *arena, const ldr_site *site,
                                    const ldr_aws_settings *settings, ldr_progress *progress,
                                    ldr_aws_credentials *credentials, ldr_error *error);

/* The URL of a bucket, without a final slash, and that of STS. NULL when memory runs out. */
const char *ldr_aws_bucket_url(ldr_arena *arena, const ldr_aws_settings *settings,
                               const char *bucket);
const char *ldr_aws_sts_url(ldr_arena *arena, const ldr_aws_settings *settings);

/* Sets the reply's reason and region from the XML of a refusal. */
void ldr_aws_read_refusal(const char *body, ldr_reply *reply);

#endif
