/* Any web server. The credentials and the query of the URL that was named go with each request. */
#include "host/base/text.h"
#include "host/storage/remote/remote.h"

/* What may stand in a path or a query as it is. Both are escaped already, but for what people type,
 * such as spaces. */
#define UNTOUCHED "%/:@!$&'()*+,;=?"

/* A document is a folder's key. */
static bool address(ldr_site *site, const ldr_node *file, const char *document,
                    ldr_address *request) {
    const ldr_url *named = &site->named;
    const char *key = ldr_url_escape(&request->arena, file ? file->key : document, UNTOUCHED);
    const char *query =
        ldr_url_escape(&request->arena, named->query ? named->query : "", UNTOUCHED);
    if (!key || !query)
        return false;
    request->url = ldr_arena_format(&request->arena, "%s/%s%s%s%s", site->base, key,
                                    !file && *key ? "/" : "", *query ? "?" : "", query);
    request->user = named->user;
    request->password = named->password;
    return request->url;
}

static ldr_status explain(const ldr_site *site, const ldr_reply *reply, ldr_error *error) {
    (void)site;
    if (reply->code == 404 || reply->code == 410) {
        ldr_error_append(error, ", so it is missing. Check the URL. In a folder without an index "
                                "page only the usual file names are found; name any other file");
        return LDR_ERROR_NOT_FOUND;
    }
    if (reply->code == 401)
        ldr_error_append(error, ". Put the right user and password in the URL, before the host");
    else if (reply->code == 403)
        ldr_error_append(error,
                         ". Check the URL and its credentials; a signed URL may have expired");
    else
        ldr_error_append(error, ". Check that the URL is that of a model's file or folder");
    return LDR_ERROR_IO;
}

/* What a browser shows of a repository is no file of it. */
static ldr_status refuse_hub_pages(ldr_site *site, const ldr_warnings *warnings, ldr_error *error) {
    (void)warnings;
    const char *key = site->named.key, *name = strchr(key, '/');
    if (!name || !(ldr_equal(site->base, "https://huggingface.co") ||
                   ldr_equal(site->base, "https://hf.co")))
        return LDR_OK;
    const char *rest = name + 1 + strcspn(name + 1, "/");
    bool has_revision = ldr_starts_with(rest, "/tree/") || ldr_starts_with(rest, "/blob/");
    if (*rest && !has_revision)
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_USAGE, "%s/%s is a web page of the hub. Name hf://%.*s%s%s",
                    site->base, key, (int)(rest - key), key, has_revision ? "@" : "",
                    has_revision ? rest + strlen("/tree/") : "");
}

const ldr_service ldr_web_service = {
    .connect = refuse_hub_pages, .address = address, .explain = explain};
