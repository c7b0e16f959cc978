#include "host/storage/remote/attempt.h"

#include "host/base/checked.h"
#include "host/base/text.h"

#include <inttypes.h>
#include <stdlib.h>

enum {
    /* Small enough to stay in the core's cache between the socket and the destination. */
    RECEIVE_BYTES = 256 << 10,
    /* Of a document, and of a file whose size only its end shows. */
    MAX_BODY_BYTES = 64 << 20,
    MAX_REFUSAL_BYTES = 64 << 10,
    /* A server that sends less than this in the timeout has stalled. */
    SIGN_OF_LIFE_BYTES = 1024
};

/* ---- Judging a reply ---- */

static bool same_version(const ldr_node *file, const ldr_reply *reply) {
    const ldr_validators *known = &file->validators, *sent = &reply->validators;
    if (reply->html && !file->is_page)
        return false;
    if (known->etag && sent->etag)
        return known->etag == sent->etag;
    if (file->site->service->pinned)
        return true;
    if (known->modified && sent->modified)
        return known->modified == sent->modified;
    return !known->etag && !known->modified;
}

static ldr_verdict judge_file(ldr_attempt *attempt) {
    ldr_fetch *fetch = attempt->fetch;
    ldr_node *file = fetch->file;
    const ldr_reply *reply = &attempt->reply;
    uint64_t total;
    if (!ldr_reply_extent(reply, &attempt->position, &attempt->limit, &total) ||
        attempt->position > fetch->next)
        return LDR_WRONG_RANGE;
    bool sized = file->size != LDR_UNKNOWN_SIZE;
    if (reply->has_range &&
        (attempt->limit <= fetch->next || (!sized && total == LDR_UNKNOWN_SIZE)))
        return LDR_WRONG_RANGE;
    if ((sized && total != LDR_UNKNOWN_SIZE && total != file->size) ||
        (file->probed && !same_version(file, reply)))
        return LDR_CHANGED;
    if (fetch->probe) {
        file->size = sized ? file->size : total;
        file->probed = true;
        file->validators = reply->validators;
        file->is_page = reply->html;
        file->ignores_ranges = !reply->has_range && file->size > fetch->end;
        fetch->stop = fetch->end = LDR_MIN(fetch->end, file->size);
    }
    attempt->limit = LDR_MIN(attempt->limit, file->size);
    return LDR_ACCEPTED;
}

static ldr_verdict judge(ldr_attempt *attempt) {
    const ldr_reply *reply = &attempt->reply;
    if (reply->code != 200 && (reply->code != 206 || !attempt->fetch->file))
        return LDR_REFUSED;
    if (reply->encoded)
        return LDR_ENCODED;
    return attempt->fetch->file ? judge_file(attempt) : LDR_ACCEPTED;
}

static size_t on_header(char *line, size_t one, size_t length, void *context) {
    (void)one;
    ldr_attempt *attempt = context;
    ldr_reply_add_line(&attempt->reply, line, length);
    if (attempt->reply.complete && attempt->verdict == LDR_UNJUDGED) {
        atomic_store(&attempt->fetch->site->answered, true);
        atomic_store(&attempt->fetch->site->old, attempt->reply.old);
        attempt->heard_at = uv_hrtime();
        attempt->verdict = judge(attempt);
    }
    return length;
}

/* ---- Its body ---- */

static bool keep(ldr_attempt *attempt, const char *bytes, size_t length) {
    ldr_characters *body = &attempt->fetch->body;
    if (body->count + length > MAX_BODY_BYTES)
        attempt->verdict = LDR_TOO_LARGE;
    else if (!ldr_characters_add(body, bytes, length))
        attempt->verdict = LDR_NO_MEMORY;
    return attempt->verdict == LDR_ACCEPTED;
}

void ldr_fetch_deliver(ldr_fetch *fetch, uint64_t offset, const char *bytes, size_t length) {
    uint64_t until = LDR_MIN(offset + length, fetch->stop);
    if (offset > fetch->next || until <= fetch->next)
        return;
    memcpy(fetch->buffer, bytes + (fetch->next - offset), until - fetch->next);
    fetch->buffer += until - fetch->next;
    fetch->next = until;
}

static bool take_file_bytes(ldr_attempt *attempt, const char *bytes, size_t length) {
    ldr_fetch *fetch = attempt->fetch;
    uint64_t start = attempt->position, end = start + length;
    bool counting = fetch->file->size == LDR_UNKNOWN_SIZE;
    if (end > attempt->limit || (counting && end > MAX_BODY_BYTES)) {
        attempt->verdict = counting ? LDR_TOO_LARGE : LDR_OVERRAN;
        return false;
    }
    attempt->position = end;
    ldr_fetch_deliver(fetch, start, bytes, length);
    uint64_t early = LDR_MAX(start, fetch->stop), early_end = LDR_MIN(end, fetch->end);
    if (early < early_end) {
        if (fetch->body.count == 0)
            fetch->body_offset = early;
        if (!keep(attempt, bytes + (early - start), early_end - early))
            return false;
    }
    return end <= fetch->end || counting;
}

/* Reading a short refusal to its end keeps the connection. */
static bool take_refusal(ldr_attempt *attempt, const char *bytes, size_t length) {
    size_t kept = strlen(attempt->refusal);
    memcpy(attempt->refusal + kept, bytes, LDR_MIN(length, sizeof attempt->refusal - 1 - kept));
    attempt->position += length;
    return attempt->position < MAX_REFUSAL_BYTES;
}

/* For as long as a fast server keeps the socket full, libcurl would go on reading. The end of a
 * reply is always taken, because one that ends while it is paused loses its connection. */
static bool is_far_ahead(const ldr_attempt *attempt) {
    const ldr_fetch *fetch = attempt->fetch;
    return fetch->file && fetch->body.count >= RECEIVE_BYTES &&
           attempt->position + RECEIVE_BYTES < fetch->end;
}

static size_t on_body(char *bytes, size_t one, size_t length, void *context) {
    (void)one;
    ldr_attempt *attempt = context;
    const ldr_fetch *fetch = attempt->fetch;
    attempt->paused = is_far_ahead(attempt);
    if (attempt->paused)
        return CURL_WRITEFUNC_PAUSE;
    attempt->unheard += length;
    if (attempt->unheard >= SIGN_OF_LIFE_BYTES) {
        atomic_fetch_add(&fetch->site->remote->received, attempt->unheard);
        attempt->heard_at = uv_hrtime();
        attempt->unheard = 0;
    }
    bool goes_on = false;
    if (attempt->verdict == LDR_REFUSED)
        goes_on = take_refusal(attempt, bytes, length);
    else if (attempt->verdict == LDR_ACCEPTED)
        goes_on = (fetch->file ? take_file_bytes : keep)(attempt, bytes, length);
    return goes_on ? length : 0;
}

void ldr_attempt_conclude(ldr_attempt *attempt, CURLcode result) {
    ldr_fetch *fetch = attempt->fetch;
    if (result == CURLE_OUT_OF_MEMORY)
        attempt->verdict = LDR_NO_MEMORY;
    if (result != CURLE_OK || attempt->verdict != LDR_ACCEPTED)
        return;
    if (!fetch->file) {
        fetch->finished = keep(attempt, "", 0);
    } else if (fetch->file->size == LDR_UNKNOWN_SIZE) {
        fetch->file->size = attempt->position;
        fetch->stop = fetch->end = LDR_MIN(fetch->end, attempt->position);
    }
}

/* ---- The request ---- */

static ldr_status choose_target(ldr_attempt *attempt, ldr_error *error) {
    const ldr_fetch *fetch = attempt->fetch;
    ldr_address *request = &attempt->request;
    ldr_remote *remote = fetch->site->remote;
    if (!fetch->site->service->address(fetch->site, fetch->file, fetch->document, request))
        return ldr_out_of_memory(error);
    const char *target = fetch->redirect;
    if (!target && fetch->file) {
        uv_mutex_lock(&remote->lock);
        attempt->remembered = fetch->file->location;
        if (attempt->remembered)
            target = ldr_arena_string(&request->arena, fetch->file->location);
        uv_mutex_unlock(&remote->lock);
    }
    attempt->at_home = !target && !attempt->remembered;
    if (attempt->at_home)
        return LDR_OK;
    const char *home = request->url;
    request->url = target ? ldr_arena_string(&request->arena, target) : NULL;
    if (!request->url)
        return ldr_out_of_memory(error);
    ldr_url from, to;
    LDR_TRY(ldr_url_parse(&request->arena, home, &from, error));
    LDR_TRY(ldr_url_parse(&request->arena, request->url, &to, error));
    /* A URL that a signing service redirects to has a signature of its own. */
    attempt->at_home = ldr_equal(from.base, to.base) && !request->signature;
    return LDR_OK;
}

static bool add_header(ldr_attempt *attempt, const char *header) {
    struct curl_slist *longer = ldr_curl.slist_append(attempt->headers, header);
    attempt->headers = longer ? longer : attempt->headers;
    return longer;
}

#define SET(option, value) \
    (ldr_curl.easy_setopt(attempt->easy, CURLOPT_##option, value) == CURLE_OK)

static bool set_credentials(ldr_attempt *attempt) {
    const ldr_address *request = &attempt->request;
    for (size_t i = 0; i < LDR_COUNT(request->headers); i++)
        if (request->headers[i] && !add_header(attempt, request->headers[i]))
            return false;
    return (!request->user || (SET(USERNAME, request->user) &&
                               SET(PASSWORD, request->password ? request->password : ""))) &&
           (!request->signature || SET(AWS_SIGV4, request->signature));
}

/* libcurl reads the proxy variables itself, but not those of certificates. A file of authorities is
 * parsed whole for each connection, which takes 50 ms, and a folder only as far as is needed. So
 * where both are trusted, the file is left out until the folder has failed. */
static bool set_authorities(ldr_attempt *attempt) {
    ldr_site *site = attempt->fetch->site;
    const char *file = site->ca_file, *folder = LDR_VARIABLE("SSL_CERT_DIR");
    if (!file && !folder)
        folder = ldr_curl.version_info(CURLVERSION_NOW)->capath;
    /* Not every TLS library takes a folder. */
    bool has_folder = SET(CAPATH, folder) && SET(PROXY_CAPATH, folder) && folder;
    attempt->without_ca_file = has_folder && !atomic_load(&site->needs_ca_file);
    if (file && (!SET(CAINFO, file) || !SET(PROXY_CAINFO, file)))
        return false;
    return !attempt->without_ca_file || SET(CAINFO, (const char *)NULL);
}

static bool set_options(ldr_attempt *attempt) {
    const ldr_fetch *fetch = attempt->fetch;
    char range[48];
    snprintf(range, sizeof range, "%" PRIu64 "-%" PRIu64, fetch->next, fetch->end - 1);
#if CURL_AT_LEAST_VERSION(7, 87, 0)
    (void)SET(QUICK_EXIT, 1L); /* so that cancelling does not wait for a name's look-up */
#endif
    /* HTTP/2 would put on one connection what is meant for many. */
    return SET(URL, attempt->request.url) && SET(PATH_AS_IS, 1L) && SET(PRIVATE, attempt) &&
           SET(HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1) && SET(NOSIGNAL, 1L) &&
           SET(USERAGENT, "loader/" LDR_VERSION) && SET(BUFFERSIZE, (long)RECEIVE_BYTES) &&
           SET(SUPPRESS_CONNECT_HEADERS, 1L) && SET(HEADERFUNCTION, on_header) &&
           SET(HEADERDATA, attempt) && SET(WRITEFUNCTION, on_body) && SET(WRITEDATA, attempt) &&
           (!fetch->file || SET(RANGE, range)) && (!fetch->form || SET(POSTFIELDS, fetch->form)) &&
           set_authorities(attempt) && (!attempt->at_home || set_credentials(attempt)) &&
           add_header(attempt, "Accept-Encoding: identity") && SET(HTTPHEADER, attempt->headers);
}

ldr_status ldr_attempt_start(ldr_client *client, ldr_fetch *fetch, ldr_error *error) {
    ldr_attempt *attempt = fetch->attempt = calloc(1, sizeof *attempt);
    if (!attempt)
        return ldr_out_of_memory(error);
    attempt->fetch = fetch;
    attempt->asked = fetch->next;
    fetch->body.count = 0;
    LDR_TRY(choose_target(attempt, error));
    attempt->heard_at = uv_hrtime();
    attempt->easy = ldr_curl.easy_init();
    if (!attempt->easy || !set_options(attempt) ||
        ldr_curl.multi_add_handle(client->multi, attempt->easy) != CURLM_OK)
        return ldr_out_of_memory(error);
    attempt->client = client;
    atomic_fetch_add(&fetch->site->remote->requests, 1);
    return LDR_OK;
}

void ldr_attempt_end(ldr_fetch *fetch) {
    ldr_attempt *attempt = fetch->attempt;
    if (!attempt)
        return;
    if (attempt->client)
        ldr_curl.multi_remove_handle(attempt->client->multi, attempt->easy);
    if (attempt->easy)
        ldr_curl.easy_cleanup(attempt->easy);
    if (fetch->reply)
        *fetch->reply = attempt->reply;
    atomic_fetch_add(&fetch->site->remote->received, attempt->unheard);
    ldr_curl.slist_free_all(attempt->headers);
    ldr_arena_free(&attempt->request.arena);
    free(attempt);
    fetch->attempt = NULL;
}
