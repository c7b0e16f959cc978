#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/storage/remote/attempt.h"

#include <stdlib.h>

/* Each failure uses up patience, and progress restores it. The wait doubles with what is used,
 * from timeout / 200: at the usual timeout, from 0.1 s to 6.4 s. */
enum { PATIENCE = 8, COST_OF_STALL = 3, COST_IF_NEVER_ANSWERED = 2, FIRST_WAIT_DIVISOR = 200 };
enum { PROGRESS_BYTES = 1024, LONGEST_WAIT_IN_TIMEOUTS = 3 };
enum { MAX_REDIRECTS = 10, MAX_RENEWALS = 3, POLL_NANOSECONDS = 20000000 };
/* The server that still speaks HTTP/1.0 is Python's. It lets five connections wait, and each one
 * beyond those loses a second. */
enum { AT_ONCE_IF_OLD = 4 };

static const char *name_of(const ldr_fetch *fetch) {
    return fetch->file ? fetch->file->path : fetch->site->named.base;
}

static bool is_settled(const ldr_fetch *fetch) {
    return fetch->finished || fetch->given_up ||
           (fetch->file && fetch->next >= fetch->stop && fetch->file->size != LDR_UNKNOWN_SIZE);
}

static void remember_location(ldr_fetch *fetch, const char *location) {
    free(fetch->redirect);
    fetch->redirect = NULL;
    fetch->redirects = 0;
    if (!fetch->file)
        return;
    char *copy = location ? strdup(location) : NULL; /* without it, the redirect is repeated */
    uv_mutex_lock(&fetch->site->remote->lock);
    free(fetch->file->location);
    fetch->file->location = copy;
    uv_mutex_unlock(&fetch->site->remote->lock);
}

/* ---- What follows a request ---- */

static bool made_progress(const ldr_attempt *attempt) {
    const ldr_fetch *fetch = attempt->fetch;
    uint64_t gained = attempt->verdict == LDR_ACCEPTED && attempt->position > attempt->asked
                          ? attempt->position - attempt->asked
                          : 0;
    return fetch->file && fetch->file->size != LDR_UNKNOWN_SIZE &&
           (gained >= PROGRESS_BYTES || gained * 4 >= fetch->end - attempt->asked);
}

static const char *remedy_after_retries(const ldr_attempt *attempt) {
    if (attempt->reply.code != 429)
        return "Check the network, the proxy variables and the server, and try again";
    return attempt->fetch->site->service == &ldr_hub_service
               ? "The hub limits requests: try again later, or with an HF_TOKEN that is allowed "
                 "more"
               : "The server limits requests: try again later, or with fewer --threads";
}

static ldr_status retry(ldr_fetch *fetch, int cost, const char *cause, ldr_error *error) {
    const ldr_attempt *attempt = fetch->attempt;
    const ldr_site *site = fetch->site;
    if (fetch->once) {
        fetch->given_up = true;
        return LDR_OK;
    }
    if (made_progress(attempt))
        fetch->patience_used = fetch->attempts = fetch->renewals = 0;
    else
        fetch->patience_used += cost;
    fetch->attempts++;
    if (fetch->patience_used >= PATIENCE || (fetch->unbroken && fetch->started_body))
        return ldr_fail(error, LDR_ERROR_IO, "cannot read %s: %s (%.*s, %d attempt%s). %s",
                        name_of(fetch), cause, (int)ldr_url_base_length(attempt->request.url),
                        attempt->request.url, fetch->attempts, fetch->attempts > 1 ? "s" : "",
                        remedy_after_retries(attempt));
    /* Jitter keeps the workers and the ranks from all coming back at once. */
    uint64_t now = uv_hrtime();
    double wait = site->timeout / FIRST_WAIT_DIVISOR * (double)((1 << fetch->patience_used) >> 1) *
                  (0.75 + (double)(now % 1024) / 2048);
    if (!fetch->hurried && attempt->reply.complete &&
        attempt->reply.retry_seconds != LDR_UNKNOWN_SIZE)
        wait = LDR_MAX(wait, LDR_MIN((double)attempt->reply.retry_seconds,
                                     LONGEST_WAIT_IN_TIMEOUTS * site->timeout));
    fetch->resume_at = now + (uint64_t)(wait * 1e9);
    if (fetch->patience_used > 1)
        remember_location(fetch, NULL);
    if (fetch->file && fetch->file->size == LDR_UNKNOWN_SIZE) { /* its bytes are counted afresh */
        fetch->buffer -= fetch->next;
        fetch->next = 0;
    }
    atomic_fetch_add(&site->remote->retries, 1);
    return LDR_OK;
}

ldr_status ldr_changed(const ldr_node *file, ldr_error *error) {
    return ldr_fail(error, LDR_ERROR_IO,
                    "%s changed after it was opened, so the weights could mix two versions. Try "
                    "again once nothing is writing to it",
                    file->path);
}

static void find_absent(ldr_fetch *fetch, int code) {
    fetch->file->absent_code = code;
    fetch->finished = true;
}

/* As from /models/llama to /models/llama/. */
static bool leads_to_folder(const char *target) {
    size_t length = strcspn(target, "?#");
    return length > 0 && target[length - 1] == '/';
}

static ldr_status follow(ldr_fetch *fetch, const char *target, ldr_error *error) {
    const ldr_attempt *attempt = fetch->attempt;
    const ldr_site *site = fetch->site;
    if (fetch->probe && !site->service->immutable && leads_to_folder(target)) {
        find_absent(fetch, 404);
        return LDR_OK;
    }
    const char *objection = NULL;
    if (++fetch->redirects > MAX_REDIRECTS)
        objection = "is one redirect too many";
    else if (!ldr_is_web_url(target))
        objection = "is neither HTTP nor HTTPS";
    else if (!ldr_url_is_secure(target) && ldr_url_is_secure(attempt->request.url))
        objection = "would give up TLS";
    else if (fetch->form)
        objection = "would be sent credentials";
    if (objection)
        return ldr_fail(error, LDR_ERROR_IO,
                        "cannot read %s: it redirects (HTTP %d) to %.*s, which %s. Name the file's "
                        "own URL",
                        name_of(fetch), attempt->reply.code, (int)strcspn(target, "?#"), target,
                        objection);
    if (site->service == &ldr_web_service || !attempt->at_home) {
        ldr_status status = ldr_files_permit(site->remote->files, target, error);
        if (status != LDR_OK) {
            ldr_error_prepend(error, "%s redirects, and ", name_of(fetch));
            return status;
        }
    }
    free(fetch->redirect);
    fetch->redirect = strdup(target);
    return fetch->redirect ? LDR_OK : ldr_out_of_memory(error);
}

ldr_status ldr_refusal(const ldr_site *site, const char *path, const ldr_reply *reply,
                       ldr_error *error) {
    int code = reply->code;
    ldr_status status = code == 404 || code == 410 ? LDR_ERROR_NOT_FOUND : LDR_ERROR_IO;
    ldr_error_set(error, status, "cannot read %s: HTTP %d%s%s", path, code,
                  reply->reason[0] ? " " : "", reply->reason);
    if (code == 407)
        ldr_error_append(error, ". The proxy wants credentials: put them in its variable's URL");
    else if (site->service->explain)
        status = site->service->explain(site, reply, error);
    if (error)
        error->status = status;
    return status;
}

static ldr_status answer_refusal(ldr_fetch *fetch, ldr_progress *progress, ldr_error *error) {
    ldr_attempt *attempt = fetch->attempt;
    ldr_site *site = fetch->site;
    ldr_reply *reply = &attempt->reply;
    int code = reply->code;
    if (attempt->at_home && site->service->recover &&
        site->service->recover(site, &attempt->request, reply, attempt->refusal, progress) &&
        fetch->renewals++ < MAX_RENEWALS) {
        remember_location(fetch, NULL);
        return LDR_OK;
    }
    char *target = NULL;
    ldr_curl.easy_getinfo(attempt->easy, CURLINFO_REDIRECT_URL, &target);
    if (target)
        return follow(fetch, target, error);
    if (code == 408 || code == 429 || (code >= 500 && code != 501)) {
        char cause[96];
        snprintf(cause, sizeof cause, "HTTP %d%s%s", code, reply->reason[0] ? " " : "",
                 reply->reason);
        return retry(fetch, 1, cause, error);
    }
    if (code == 416 && fetch->probe && !fetch->file->probed) { /* there is no first byte */
        fetch->file->probed = true;
        fetch->file->size = fetch->stop = fetch->end = 0;
        return LDR_OK;
    }
    if (code == 416 && fetch->file)
        return ldr_changed(fetch->file, error);
    /* A signed URL has expired, most likely; the redirect gives a new one. */
    if ((attempt->remembered || (fetch->redirect && code != 404)) && code >= 400 &&
        fetch->renewals++ < MAX_RENEWALS) {
        remember_location(fetch, NULL);
        atomic_fetch_add(&site->remote->retries, 1);
        return LDR_OK;
    }
    /* Those who may not list a bucket are told 403 of what is not in it. */
    bool absent = code == 404 || code == 410 ||
                  (code == 403 && (!reply->reason[0] || ldr_equal(reply->reason, "AccessDenied")));
    if (absent && fetch->probe && !fetch->file->is_file)
        find_absent(fetch, code);
    else if (fetch->once)
        fetch->given_up = true;
    else
        return ldr_refusal(site, name_of(fetch), reply, error);
    return LDR_OK;
}

static ldr_status answer_breakdown(ldr_fetch *fetch, CURLcode result, ldr_error *error) {
    const char *url = fetch->attempt->request.url;
    bool unverified =
        result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_SSL_CACERT_BADFILE;
    if (unverified && fetch->attempt->without_ca_file) {
        atomic_store(&fetch->site->needs_ca_file, true);
        return LDR_OK;
    }
    if (unverified)
        return ldr_fail(error, LDR_ERROR_IO,
                        "cannot read %s: the TLS certificate of %.*s could not be verified (%s). "
                        "If its authority is your own, name that one's PEM file in SSL_CERT_FILE",
                        name_of(fetch), (int)ldr_url_base_length(url), url,
                        ldr_curl.easy_strerror(result));
    /* libcurl's longer messages may quote a proxy's password. */
    return retry(fetch, atomic_load(&fetch->site->answered) ? 1 : COST_IF_NEVER_ANSWERED,
                 result == CURLE_OK ? "the reply ended early" : ldr_curl.easy_strerror(result),
                 error);
}

static ldr_status unusable(const ldr_fetch *fetch, const char *what, ldr_error *error) {
    return ldr_fail(error, LDR_ERROR_IO,
                    "cannot read %s: the server (HTTP %d) sent %s. Correct the server, or download "
                    "the model and name its folder",
                    name_of(fetch), fetch->attempt->reply.code, what);
}

static ldr_status answer(ldr_fetch *fetch, CURLcode result, ldr_progress *progress,
                         ldr_error *error) {
    switch (fetch->attempt->verdict) {
    case LDR_REFUSED:
        return answer_refusal(fetch, progress, error);
    case LDR_WRONG_RANGE:
        return retry(fetch, 1, "the server sent another range than it was asked for", error);
    case LDR_OVERRAN:
        return unusable(fetch, "more than the range that it announced", error);
    case LDR_CHANGED:
        return ldr_changed(fetch->file, error);
    case LDR_ENCODED:
        return unusable(fetch, "it compressed, although it was asked not to", error);
    case LDR_TOO_LARGE:
        return unusable(fetch, "a reply that is too large, or does not state its size", error);
    case LDR_NO_MEMORY:
        return ldr_out_of_memory(error);
    default:
        if (!is_settled(fetch))
            return answer_breakdown(fetch, result, error);
        if (fetch->attempt->position < fetch->end) /* a later window will ask again */
            atomic_fetch_add(&fetch->site->remote->retries, 1);
        return LDR_OK;
    }
}

/* ---- Running them ---- */

static void note_acceptance(ldr_fetch *fetch) {
    const ldr_attempt *attempt = fetch->attempt;
    if (!attempt || attempt->verdict != LDR_ACCEPTED)
        return;
    fetch->started_body = true;
    if (fetch->redirect)
        remember_location(fetch, attempt->request.url);
}

static ldr_status finish(ldr_attempt *attempt, CURLcode result, ldr_progress *progress,
                         ldr_error *error) {
    ldr_fetch *fetch = attempt->fetch;
    ldr_attempt_conclude(attempt, result);
    note_acceptance(fetch);
    ldr_status status = answer(fetch, result, progress, error);
    ldr_attempt_end(fetch);
    /* An index page is only a help, wherever it leads. */
    fetch->given_up |=
        fetch->once && !fetch->file && status != LDR_OK && status != LDR_ERROR_MEMORY;
    return fetch->given_up ? LDR_OK : status;
}

static ldr_status answer_finished(ldr_client *client, ldr_progress *progress, ldr_error *error) {
    int left;
    for (const CURLMsg *message; (message = ldr_curl.multi_info_read(client->multi, &left));) {
        ldr_attempt *attempt;
        CURLcode result = message->data.result;
        ldr_curl.easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &attempt);
        LDR_TRY(finish(attempt, result, progress, error));
    }
    return LDR_OK;
}

static ldr_status tend(ldr_client *client, ldr_fetch *fetch, ldr_error *error) {
    uint64_t now = uv_hrtime();
    if (!fetch->attempt)
        return now >= fetch->resume_at ? ldr_attempt_start(client, fetch, error) : LDR_OK;
    if ((double)(now - fetch->attempt->heard_at) < fetch->site->timeout * 1e9)
        return LDR_OK;
    char cause[64];
    snprintf(cause, sizeof cause, "timed out after %g s of silence", fetch->site->timeout);
    ldr_status status = retry(fetch, COST_OF_STALL, cause, error);
    ldr_attempt_end(fetch);
    return status;
}

static ldr_status run(ldr_client *client, ldr_fetch *fetches, size_t count, size_t at_once,
                      ldr_progress *progress, ldr_error *error) {
    for (uint64_t first = 0, polled_at = uv_hrtime();;) {
        size_t active = 0;
        for (size_t i = first; i < count && active < at_once; i++) {
            ldr_fetch *fetch = &fetches[i];
            note_acceptance(fetch);
            if (!is_settled(fetch)) {
                active++;
                LDR_TRY(tend(client, fetch, error));
                continue;
            }
            first += i == first;
            if (fetch->stop == fetch->end)
                ldr_attempt_end(fetch);
        }
        if (active == 0)
            return LDR_OK;
        ldr_client_turn(client);
        LDR_TRY(answer_finished(client, progress, error));
        if (uv_hrtime() - polled_at >= POLL_NANOSECONDS) {
            polled_at = uv_hrtime();
            LDR_TRY(ldr_progress_add(progress, 0, error));
        }
    }
}

ldr_status ldr_client_borrow(ldr_remote *remote, ldr_client **client, ldr_error *error) {
    LDR_TRY(ldr_curl_load(error));
    uv_mutex_lock(&remote->lock);
    *client = remote->idle_clients;
    if (*client)
        remote->idle_clients = (*client)->next_idle;
    uv_mutex_unlock(&remote->lock);
    return *client ? LDR_OK : ldr_client_new(client, error);
}

void ldr_client_return(ldr_remote *remote, ldr_client *client) {
    uv_mutex_lock(&remote->lock);
    client->next_idle = remote->idle_clients;
    remote->idle_clients = client;
    uv_mutex_unlock(&remote->lock);
}

ldr_status ldr_fetch_all(ldr_fetch *fetches, size_t count, size_t at_once, ldr_progress *progress,
                         ldr_error *error) {
    ldr_client *client;
    if (count == 0)
        return LDR_OK;
    if (atomic_load(&fetches->site->old))
        at_once = LDR_MIN(at_once, AT_ONCE_IF_OLD);
    LDR_TRY(ldr_client_borrow(fetches->site->remote, &client, error));
    progress = progress ? progress : fetches->site->remote->files->progress;
    ldr_status status = run(client, fetches, count, at_once, progress, error);
    for (size_t i = 0; i < count; i++)
        ldr_attempt_end(&fetches[i]);
    ldr_client_return(fetches->site->remote, client);
    return status;
}

ldr_status ldr_fetch_window(ldr_client *client, ldr_fetch *fetch, uint64_t offset, void *buffer,
                            size_t length, ldr_progress *progress, ldr_error *error) {
    fetch->next = offset;
    fetch->stop = offset + length;
    fetch->buffer = buffer;
    ldr_fetch_deliver(fetch, fetch->body_offset, fetch->body.items, fetch->body.count);
    if (fetch->next == fetch->stop)
        return LDR_OK;
    fetch->body.count = 0;
    ldr_attempt *attempt = fetch->attempt;
    if (attempt) /* the silence since the last window was this side's */
        attempt->heard_at = uv_hrtime();
    if (attempt && attempt->paused) {
        attempt->paused = false;
        CURLcode result = ldr_curl.easy_pause(attempt->easy, CURLPAUSE_CONT);
        if (result != CURLE_OK)
            LDR_TRY(finish(attempt, result, progress, error));
    }
    return run(client, fetch, 1, 1, progress, error);
}

void ldr_fetch_end(ldr_fetch *fetch) {
    ldr_attempt_end(fetch);
    free(fetch->body.items);
    free(fetch->redirect);
    *fetch = (ldr_fetch){0};
}
