/* What a folder holds when its server will not say: those of the usual names that it answers to,
 * and those that its index page links to, if it has one. */
#include "host/base/text.h"
#include "host/storage/remote/fetch.h"
#include "host/storage/remote/listings.h"

#include <stdlib.h>

enum { NUMBERS_PER_WAVE = 8, MAX_NUMBER = 4096 };

typedef LDR_LIST(ldr_node *) node_list;

static ldr_node *child_by_pattern(ldr_node *folder, const char *pattern, int number) {
    size_t before = strcspn(pattern, "#"), digits = strspn(pattern + before, "#");
    if (digits == 0)
        return ldr_node_child(folder, pattern);
    return ldr_node_child(folder, ldr_arena_format(&folder->site->remote->arena, "%.*s%0*d%s",
                                                   (int)before, pattern, (int)digits, number,
                                                   pattern + before + digits));
}

/* Some servers answer every URL with their front page. */
static ldr_status try_names(const node_list *names, ldr_fetch *page, bool *any, ldr_error *error) {
    LDR_TRY(ldr_probe(names->items, names->count, false, page, error));
    *any = false;
    for (size_t i = 0; i < names->count; i++) {
        ldr_node *node = names->items[i];
        if (node->is_page) {
            node->is_file = false;
            node->absent_code = 404;
        }
        *any |= node->is_file;
    }
    return LDR_OK;
}

static ldr_status try_numbers(ldr_node *folder, const char *pattern, node_list *names,
                              ldr_error *error) {
    bool any = true;
    for (int number = 1; any && number <= MAX_NUMBER;) {
        for (names->count = 0; names->count < NUMBERS_PER_WAVE; number++) {
            ldr_node *child = child_by_pattern(folder, pattern, number);
            if (!child || !LDR_PUSH(names, child))
                return ldr_out_of_memory(error);
        }
        LDR_TRY(try_names(names, NULL, &any, error));
    }
    return LDR_OK;
}

static ldr_status try_usual_names(ldr_node *folder, node_list *names, ldr_fetch *page,
                                  ldr_error *error) {
    const char *const *patterns = folder->site->remote->files->usual_names;
    for (size_t i = 0; patterns && patterns[i]; i++) {
        ldr_node *child = child_by_pattern(folder, patterns[i], 0);
        if (!child || !LDR_PUSH(names, child))
            return ldr_out_of_memory(error);
    }
    bool any;
    LDR_TRY(try_names(names, page, &any, error));
    for (size_t i = 0; any && patterns[i]; i++) {
        const ldr_node *first = child_by_pattern(folder, patterns[i], 0);
        if (!first)
            return ldr_out_of_memory(error);
        if (first->is_file && strchr(patterns[i], '#'))
            LDR_TRY(try_numbers(folder, patterns[i], names, error));
    }
    return LDR_OK;
}

static bool add_linked(void *folder, const ldr_listed *entry) {
    ldr_node *child = ldr_node_child(folder, entry->name);
    if (child && (!child->absent_code || entry->is_folder))
        ldr_node_found(child, !entry->is_folder);
    return child;
}

ldr_status ldr_guess_children(ldr_node *folder, ldr_error *error) {
    node_list names = {0};
    ldr_reply reply = {0};
    ldr_fetch page = {.site = folder->site, .document = folder->key, .once = true, .reply = &reply};
    bool may_have_page = folder->site->service == &ldr_web_service;
    ldr_status status = try_usual_names(folder, &names, may_have_page ? &page : NULL, error);
    if (status == LDR_OK && page.finished && reply.html &&
        !ldr_read_index_page(&folder->site->remote->arena, page.body.items, add_linked, folder))
        status = ldr_out_of_memory(error);
    ldr_fetch_end(&page);
    free(names.items);
    folder->guessed = status == LDR_OK;
    /* What is said of its files tells more than what was said of a folder's own URL. */
    for (const ldr_node *child = folder->first_child; child && !folder->is_folder;
         child = child->next_sibling)
        if (child->absent_code == 403 || !folder->parent)
            folder->absent_code = child->absent_code;
    return status;
}
