#include "host/storage/remote/reply.h"

#include "host/base/checked.h"
#include "host/base/text.h"

#include <stdio.h>
#include <strings.h>
#include <xxhash.h>

enum { LONGEST_LINE = 8192 };

void ldr_copy_word(char word[64], const char *text) {
    size_t length = strspn(text, "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-");
    snprintf(word, 64, "%.*s", (int)length, text);
}

/* Moves past the digits and the `ending` after them. Unknown if either is missing. */
static uint64_t take_number(const char **text, char ending) {
    size_t digits = strspn(*text, "0123456789");
    uint64_t number = 0;
    if (digits == 0 || digits > 17 || (*text)[digits] != ending)
        return LDR_UNKNOWN_SIZE;
    for (size_t i = 0; i < digits; i++)
        number = number * 10 + (uint64_t)((*text)[i] - '0');
    *text += digits + (ending != '\0');
    return number;
}

static void read_range(ldr_reply *reply, const char *value) {
    reply->has_range = true;
    reply->first = reply->last = reply->total = LDR_UNKNOWN_SIZE;
    if (strncasecmp(value, "bytes ", 6) != 0)
        return;
    value += 6;
    reply->first = take_number(&value, '-');
    reply->last = take_number(&value, '/');
    reply->total = take_number(&value, '\0');
}

/* <URL>; rel="next", perhaps among other links. */
static void read_links(ldr_reply *reply, const char *value) {
    for (const char *start, *end; (start = strchr(value, '<')) && (end = strchr(start, '>'));) {
        const char *next = strstr(end, "rel=\"next\"");
        next = next ? next : strstr(end, "rel=next");
        value = end + strcspn(end, "<");
        if (next && next < value)
            reply->next_page_lost =
                snprintf(reply->next_page, sizeof reply->next_page, "%.*s", (int)(end - start - 1),
                         start + 1) >= (int)sizeof reply->next_page;
    }
}

/* "api";r=0;t=55 says that no requests remain for 55 seconds. The hub sends it with every reply. */
static void read_rate_limit(ldr_reply *reply, const char *value) {
    const char *spent = strstr(value, "r=0;"), *seconds = spent ? strstr(spent, "t=") : NULL;
    if (reply->code != 429 || !seconds)
        return;
    seconds += strlen("t=");
    reply->retry_seconds = take_number(&seconds, seconds[strcspn(seconds, ";,")]);
}

static uint64_t hash_of(const char *value) {
    return value[0] ? XXH3_64bits(value, strlen(value)) | 1 : 0;
}

static void read_header(ldr_reply *reply, const char *name, const char *value) {
    if (!strcasecmp(name, "Content-Length"))
        reply->length = take_number(&value, '\0');
    else if (!strcasecmp(name, "Content-Range"))
        read_range(reply, value);
    else if (!strcasecmp(name, "ETag"))
        reply->validators.etag = hash_of(value + (ldr_starts_with(value, "W/") ? 2 : 0));
    else if (!strcasecmp(name, "Last-Modified"))
        reply->validators.modified = hash_of(value);
    else if (!strcasecmp(name, "Content-Encoding")) /* S3 keeps that of an upload */
        reply->encoded =
            value[0] && strcasecmp(value, "identity") != 0 && !ldr_equal(value, "aws-chunked");
    else if (!strcasecmp(name, "Content-Type"))
        reply->html = !strncasecmp(value, "text/html", 9);
    else if (!strcasecmp(name, "Retry-After"))
        reply->retry_seconds = take_number(&value, '\0');
    else if (!strcasecmp(name, "RateLimit"))
        read_rate_limit(reply, value);
    else if (!strcasecmp(name, "X-Error-Code"))
        ldr_copy_word(reply->reason, value);
    else if (!strcasecmp(name, "X-Error-Message") && ldr_starts_with(value, "Invalid credentials"))
        ldr_copy_word(reply->reason, "InvalidCredentials");
    else if (!strcasecmp(name, "X-Amz-Bucket-Region"))
        ldr_copy_word(reply->region, value);
    else if (!strcasecmp(name, "Link"))
        read_links(reply, value);
}

void ldr_reply_add_line(ldr_reply *reply, const char *line, size_t length) {
    char text[LONGEST_LINE];
    length = LDR_MIN(length, sizeof text - 1);
    while (length > 0 && strchr(" \t\r\n", line[length - 1]))
        length--;
    memcpy(text, line, length);
    text[length] = '\0';
    char *colon = strchr(text, ':');
    if (reply->complete) /* trailers */
        return;
    if (ldr_starts_with(text, "HTTP/")) {
        const char *code = text + strcspn(text, " ");
        *reply = (ldr_reply){.length = LDR_UNKNOWN_SIZE, .retry_seconds = LDR_UNKNOWN_SIZE};
        reply->old = ldr_starts_with(text, "HTTP/1.0");
        if (code[0] && strspn(code + 1, "0123456789") == 3)
            reply->code = (code[1] - '0') * 100 + (code[2] - '0') * 10 + (code[3] - '0');
    } else if (colon) {
        *colon = '\0';
        read_header(reply, text, colon + 1 + strspn(colon + 1, " \t"));
    } else if (length == 0) {
        reply->complete = reply->code >= 200;
    }
}

bool ldr_reply_extent(const ldr_reply *reply, uint64_t *start, uint64_t *end, uint64_t *total) {
    if (!reply->has_range) {
        *start = 0;
        *end = *total = reply->length;
        return reply->code == 200;
    }
    *start = reply->first;
    *end = reply->last + 1;
    *total = reply->total;
    return reply->first <= reply->last && reply->last < reply->total &&
           (reply->length == LDR_UNKNOWN_SIZE || reply->length == *end - *start);
}
