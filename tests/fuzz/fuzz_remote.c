/* What servers send, URLs, and AWS's files. The first byte says which. Nothing is requested. */
#include "host/base/text.h"
#include "host/storage/remote/aws.h"
#include "host/storage/remote/listings.h"
#include "tests/fuzz/harness.h"

#include <stdlib.h>

static void read_reply(const char *text, size_t size) {
    ldr_reply reply = {0};
    for (const char *end = text + size, *next; text < end; text = next) {
        next = memchr(text, '\n', (size_t)(end - text));
        next = next ? next + 1 : end;
        ldr_reply_add_line(&reply, text, (size_t)(next - text));
    }
    uint64_t start, end, total;
    if (ldr_reply_extent(&reply, &start, &end, &total))
        REQUIRE(start <= end && end <= total);
    REQUIRE(!strpbrk(reply.reason, " \r\n") && !strpbrk(reply.region, "./:@"));
}

static bool check_listed(void *in_subfolders, const ldr_listed *entry) {
    REQUIRE(ldr_path_stays_inside(entry->name) && !ldr_ends_with(entry->name, "/"));
    REQUIRE(in_subfolders || !strchr(entry->name, '/'));
    REQUIRE(!entry->digest || ldr_is_digest(entry->digest));
    return true;
}

static void read_listings(ldr_arena *arena, const char *text, size_t size) {
    ldr_xml xml;
    REQUIRE(ldr_read_xml(arena, text, size, &xml));
    REQUIRE(ldr_read_bucket_page(arena, &xml, "m/", check_listed, NULL));
    ldr_xml_text(&xml, "IsTruncated");
    ldr_aws_read_refusal(text, &(ldr_reply){0});
    REQUIRE(ldr_read_index_page(arena, text, check_listed, NULL));
    json_t *entries = json_loadb(text, size, 0, NULL);
    REQUIRE(ldr_read_hub_entries(arena, entries, check_listed, arena));
    json_decref(entries);
}

static void read_url(ldr_arena *arena, char *text) {
    ldr_url url, again;
    REQUIRE(ldr_equal(ldr_url_unescape(arena, ldr_url_escape(arena, text, "/")), text));
    if (ldr_is_url(text) && ldr_url_parse(arena, text, &url, &(ldr_error){0}) == LDR_OK) {
        REQUIRE(!url.key[0] || ldr_path_stays_inside(url.key));
        REQUIRE(ldr_url_within(arena, &url, &url));
        /* The path that the readers go on with leads to the same file. */
        const char *path = ldr_arena_format(arena, "%s/%s", url.base, url.key);
        REQUIRE(ldr_is_url(ldr_path_parent(arena, path)));
        if (url.key[0] && ldr_url_parse(arena, path, &again, NULL) == LDR_OK)
            REQUIRE(ldr_equal(again.base, url.base) && ldr_equal(again.key, url.key));
    }
    ldr_hide_secrets(text);
}

static void read_profile(ldr_arena *arena, const char *text) {
    const char *value;
    REQUIRE(ldr_ini_value(arena, text, "profile a", "s3.style", &value));
    REQUIRE(ldr_ini_value(arena, text, "default", "region", &value));
    REQUIRE(!value || (ldr_ini_has(text, "default") && !strpbrk(value, "\r\n")));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size == 0)
        return 0;
    ldr_arena arena = {0};
    char *text = ldr_arena_text(&arena, (const char *)data + 1, size - 1);
    if (data[0] % 4 == 0)
        read_reply((const char *)data + 1, size - 1);
    else if (data[0] % 4 == 1)
        read_listings(&arena, text, size - 1);
    else if (data[0] % 4 == 2)
        read_url(&arena, text);
    else
        read_profile(&arena, text);
    ldr_arena_free(&arena);
    return 0;
}
