/* S3, and the stores that speak its protocol. A site is one bucket. libcurl signs the requests. */
#include "host/base/text.h"
#include "host/storage/remote/aws.h"
#include "host/storage/remote/fetch.h"
#include "host/storage/remote/listings.h"

#include <stdlib.h>

#define SHA256_OF_NOTHING "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"

enum { MAX_PAGES = 1000 };

typedef struct s3_site {
    const char *bucket;
    bool forbids_listing;

    uv_mutex_t lock; /* for all below */
    ldr_arena arena; /* it only grows, so a request may go on using earlier strings */
    ldr_aws_settings settings;
    ldr_aws_credentials credentials;
    unsigned generation; /* rises as those two change */
} s3_site;

/* A document is a query for the bucket. */
static bool address(ldr_site *site, const ldr_node *file, const char *document,
                    ldr_address *request) {
    s3_site *s3 = site->state;
    ldr_arena *arena = &request->arena;
    uv_mutex_lock(&s3->lock);
    ldr_aws_settings settings = s3->settings;
    ldr_aws_credentials credentials = s3->credentials;
    request->generation = s3->generation;
    uv_mutex_unlock(&s3->lock);
    const char *bucket = ldr_aws_bucket_url(arena, &settings, s3->bucket);
    const char *rest = file ? ldr_url_escape(arena, file->key, "/") : document;
    if (!bucket || !rest)
        return false;
    bool has_path = bucket[ldr_url_base_length(bucket)];
    request->url = ldr_arena_format(arena, "%s%s%s", bucket,
                                    file       ? "/"
                                    : has_path ? "?"
                                               : "/?",
                                    rest);
    if (!credentials.key)
        return request->url;
    request->user = credentials.key;
    request->password = credentials.secret;
    request->signature = ldr_arena_format(arena, "aws:amz:%s:s3", settings.region);
    request->headers[0] = "x-amz-content-sha256: " SHA256_OF_NOTHING;
    if (credentials.token)
        request->headers[1] =
            ldr_arena_format(arena, "x-amz-security-token: %s", credentials.token);
    return request->url && request->signature && (request->headers[1] || !credentials.token);
}

static bool has_expired(const ldr_reply *reply) {
    return ldr_equal(reply->reason, "ExpiredToken") ||
           ldr_equal(reply->reason, "TokenRefreshRequired");
}

/* Under the lock. */
static void renew(const ldr_site *site, const ldr_reply *reply, ldr_progress *progress) {
    s3_site *s3 = site->state;
    ldr_aws_credentials fresh;
    if (has_expired(reply) && s3->credentials.token &&
        ldr_aws_read_credentials(&s3->arena, site, &s3->settings, progress, &fresh, NULL) ==
            LDR_OK &&
        fresh.key && (!fresh.token || !ldr_equal(fresh.token, s3->credentials.token))) {
        s3->credentials = fresh;
        s3->generation++;
    }
    bool elsewhere = reply->code == 301 || reply->code == 307 || reply->code == 400;
    const char *region =
        elsewhere && reply->region[0] && !ldr_equal(reply->region, s3->settings.region)
            ? ldr_arena_string(&s3->arena, reply->region)
            : NULL;
    if (region) {
        s3->settings.region = region;
        s3->generation++;
    }
}

static bool recover(ldr_site *site, const ldr_address *request, ldr_reply *reply, const char *body,
                    ldr_progress *progress) {
    s3_site *s3 = site->state;
    ldr_aws_read_refusal(body, reply);
    if (reply->code == 404 || reply->code == 429 || reply->code >= 500)
        return false;
    uv_mutex_lock(&s3->lock);
    if (request->generation == s3->generation) /* else another request has seen to it */
        renew(site, reply, progress);
    bool renewed = request->generation != s3->generation;
    uv_mutex_unlock(&s3->lock);
    return renewed || ldr_equal(reply->reason, "RequestTimeout");
}

static ldr_status explain(const ldr_site *site, const ldr_reply *reply, ldr_error *error) {
    static const struct {
        const char *reason, *remedy;
    } remedies[] = {
        {"NoSuchBucket", "The bucket is missing: check its name and AWS_ENDPOINT_URL"},
        {"InvalidAccessKeyId", "The access key is unknown: check it, and AWS_ENDPOINT_URL"},
        {"SignatureDoesNotMatch", "Check the secret key"},
        {"ExpiredToken", "The temporary credentials have expired: get new ones"},
        {"InvalidToken", "Check the session token"},
        {"RequestTimeTooSkewed", "Set this machine's clock"},
        {"InvalidObjectState", "The object is archived: restore it first"},
    };
    s3_site *s3 = site->state;
    uv_mutex_lock(&s3->lock);
    bool anonymous = !s3->credentials.key;
    uv_mutex_unlock(&s3->lock);
    const char *remedy = "Check AWS_ENDPOINT_URL and AWS_REGION";
    if (reply->code == 404)
        remedy = "The object is missing: check its key";
    else if (reply->code == 403 || reply->code == 401)
        remedy = anonymous
                     ? "No credentials were found: set AWS_ACCESS_KEY_ID and "
                       "AWS_SECRET_ACCESS_KEY, or AWS_PROFILE. An instance's or a container's "
                       "role is not used; `aws configure export-credentials` gives its keys"
                     : "Access is denied: check the key, and that the credentials allow "
                       "s3:GetObject and s3:ListBucket";
    for (size_t i = 0; i < LDR_COUNT(remedies); i++)
        if (ldr_equal(reply->reason, remedies[i].reason))
            remedy = remedies[i].remedy;
    ldr_error_append(error, ". %s", remedy);
    return reply->code == 404 ? LDR_ERROR_NOT_FOUND : LDR_ERROR_IO;
}

/* ---- Listings ---- */

static bool add_listed(void *folder, const ldr_listed *entry) {
    ldr_node *child = ldr_node_child(folder, entry->name);
    if (child)
        ldr_node_found(child, !entry->is_folder);
    return child;
}

/* Sorted, and with no empty value: libcurl before 8.3 signs a query just as it stands. */
static const char *page_query(ldr_arena *arena, const char *prefix, const char *token) {
    prefix = ldr_url_escape(arena, prefix, "");
    token = ldr_url_escape(arena, token, "");
    if (!prefix || !token)
        return NULL;
    return ldr_arena_format(arena, "%s%s%sdelimiter=%%2F&list-type=2%s%s",
                            *token ? "continuation-token=" : "", token, *token ? "&" : "",
                            *prefix ? "&prefix=" : "", prefix);
}

static ldr_status fetch_page(ldr_site *site, ldr_arena *arena, const char *query, ldr_xml *page,
                             ldr_error *error) {
    s3_site *s3 = site->state;
    ldr_reply reply = {0};
    ldr_fetch fetch = {.site = site, .document = query, .reply = &reply};
    ldr_status status = query ? ldr_fetch_all(&fetch, 1, 1, NULL, error) : ldr_out_of_memory(error);
    if (status == LDR_OK && !ldr_read_xml(arena, fetch.body.items, fetch.body.count, page))
        status = ldr_out_of_memory(error);
    ldr_fetch_end(&fetch);
    s3->forbids_listing =
        reply.code == 403 && (!*reply.reason || ldr_equal(reply.reason, "AccessDenied"));
    if (status == LDR_OK && (!page->root || !ldr_equal(page->root, "ListBucketResult")))
        return ldr_fail(error, LDR_ERROR_IO,
                        "cannot list %s: the answer is not S3's. Check AWS_ENDPOINT_URL",
                        site->base);
    return status;
}

static ldr_status list_pages(ldr_node *folder, ldr_arena *arena, ldr_error *error) {
    const s3_site *s3 = folder->site->state;
    const char *prefix = ldr_arena_format(arena, "%s%s", folder->key, *folder->key ? "/" : "");
    const char *token = "";
    for (int number = 0; number < MAX_PAGES; number++) {
        ldr_xml page;
        ldr_status status =
            fetch_page(folder->site, arena, page_query(arena, prefix, token), &page, error);
        if (s3->forbids_listing && number == 0)
            return LDR_OK;
        LDR_TRY(status);
        if (!ldr_read_bucket_page(arena, &page, prefix, add_listed, folder))
            return ldr_out_of_memory(error);
        const char *truncated = ldr_xml_text(&page, "IsTruncated");
        const char *next = ldr_xml_text(&page, "NextContinuationToken");
        folder->listed = !truncated || !ldr_equal(truncated, "true");
        if (folder->listed)
            return LDR_OK;
        if (!next || !*next || ldr_equal(next, token))
            break;
        token = next;
    }
    return ldr_fail(error, LDR_ERROR_IO,
                    "cannot list %s: the listing does not end. Name the model's file instead",
                    folder->path);
}

static ldr_status list(ldr_node *folder, ldr_error *error) {
    if (((const s3_site *)folder->site->state)->forbids_listing)
        return LDR_OK;
    ldr_arena arena = {0};
    ldr_status status = list_pages(folder, &arena, error);
    ldr_arena_free(&arena);
    return status;
}

static ldr_status connect_bucket(ldr_site *site, const ldr_warnings *warnings, ldr_error *error) {
    (void)warnings;
    s3_site *s3 = LDR_NEW(&site->remote->arena, s3_site, 1);
    if (!s3 || uv_mutex_init(&s3->lock) != 0)
        return ldr_out_of_memory(error);
    site->state = s3;
    s3->bucket = site->base + strlen("s3://");
    LDR_TRY(ldr_curl_load(error));
    LDR_TRY(ldr_aws_read_settings(&s3->arena, &s3->settings, error));
    site->ca_file = s3->settings.ca_file ? s3->settings.ca_file : site->ca_file;
    LDR_TRY(
        ldr_aws_read_credentials(&s3->arena, site, &s3->settings, NULL, &s3->credentials, error));
    const curl_version_info_data *curl = ldr_curl.version_info(CURLVERSION_NOW);
    if (s3->credentials.key && curl->version_num < CURL_VERSION_BITS(7, 86, 0))
        return ldr_fail(
            error, LDR_ERROR_IO,
            "signing requests for S3 needs libcurl 7.86 or later; this is %s. Install a "
            "newer one, or name a presigned https:// URL",
            curl->version);
    return LDR_OK;
}

static void disconnect_bucket(ldr_site *site) {
    s3_site *s3 = site->state;
    uv_mutex_destroy(&s3->lock);
    ldr_arena_free(&s3->arena);
}

const ldr_service ldr_s3_service = {
    .immutable = true,
    .connect = connect_bucket,
    .disconnect = disconnect_bucket,
    .address = address,
    .list = list,
    .recover = recover,
    .explain = explain,
};
