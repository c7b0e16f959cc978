#include "tests/support/origin.h"

#include <arpa/inet.h>
#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <netinet/tcp.h>
#include <nettle/nettle-meta.h>
#include <nettle/sha2.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { KEYS_PER_PAGE = 3, STEP_BYTES = 256 << 10, LIFETIME_SECONDS = 900 };

static origin *self;
static origin_hook *self_hook;
static int log_descriptor = -1;

void answer_with(origin_exchange *exchange, int status, const char *body, const char *headers,
                 ...) {
    va_list arguments;
    va_start(arguments, headers);
    vsnprintf(exchange->headers, sizeof exchange->headers, headers, arguments);
    va_end(arguments);
    snprintf(exchange->body, sizeof exchange->body, "%s", body);
    exchange->status = status;
}

static void unescape(char *plain, const char *text, size_t length) {
    for (const char *end = text + length; text < end; text++, plain++) {
        *plain = *text;
        if (*text == '%' && end - text > 2) {
            *plain = (char)strtol((char[]){text[1], text[2], '\0'}, NULL, 16);
            text += 2;
        }
    }
    *plain = '\0';
}

static void parameter(const origin_exchange *exchange, const char *name, char value[2048]) {
    const char *found = strstr(exchange->query, name);
    found = found ? found + strlen(name) : "";
    unescape(value, found, strcspn(found, "&"));
}

static bool send_text(int socket, const origin_exchange *exchange, int status, const char *body) {
    return dprintf(socket, "HTTP/1.%d %d X\r\nContent-Length: %zu\r\n%s\r\n%s", !exchange->old,
                   status, strlen(body), exchange->headers, body) > 0;
}

/* ---- Files ---- */

static bool send_step(int socket, const origin_exchange *exchange, int file, off_t offset,
                      size_t length) {
    if (exchange->chunked)
        dprintf(socket, "%zx\r\n", length);
    atomic_fetch_add(&self->sent, length);
    bool whole;
    if (exchange->damaged) {
        char *bytes = malloc(length);
        whole = bytes && pread(file, bytes, length, offset) == (ssize_t)length;
        for (size_t i = 0; whole && i < length; i++)
            bytes[i] ^= -1;
        whole = whole && write(socket, bytes, length) == (ssize_t)length;
        free(bytes);
    } else {
        whole = sendfile(socket, file, &offset, length) == (ssize_t)length;
    }
    return whole && (!exchange->chunked || dprintf(socket, "\r\n") > 0);
}

static bool send_body(int socket, const origin_exchange *exchange, int file, uint64_t first,
                      uint64_t length) {
    struct timespec start;
    clock_gettime(CLOCK_MONOTONIC, &start);
    uint64_t allowed = exchange->cut_after < length ? exchange->cut_after : length;
    for (uint64_t done = 0, step; done < allowed; done += step) {
        step = allowed - done < STEP_BYTES ? allowed - done : STEP_BYTES;
        if (exchange->bytes_per_second) {
            uint64_t due =
                (uint64_t)start.tv_nsec + (done + step) * 1000000000 / exchange->bytes_per_second;
            struct timespec until = {start.tv_sec + (time_t)(due / 1000000000),
                                     (long)(due % 1000000000)};
            clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL);
        }
        if (!send_step(socket, exchange, file, (off_t)(first + done), step))
            return false;
    }
    if (allowed == length)
        return !exchange->chunked || dprintf(socket, "0\r\n\r\n") > 0;
    for (char byte; exchange->stalls && read(socket, &byte, 1) > 0;)
        continue;
    if (!exchange->closes)
        setsockopt(socket, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
    return false;
}

static bool send_open_file(int socket, origin_exchange *exchange, int file) {
    struct stat facts;
    if (fstat(file, &facts) != 0 || !S_ISREG(facts.st_mode))
        return send_text(socket, exchange, 404, "<Error><Code>NoSuchKey</Code></Error>");
    uint64_t size = (uint64_t)facts.st_size, first = exchange->ranged ? exchange->first : 0;
    uint64_t end = exchange->ranged && exchange->last < size ? exchange->last + 1 : size;
    if (exchange->ranged && first >= size)
        return send_text(socket, exchange, 416, "");
    char range[96] = "", version[96] = "", length[64] = "Transfer-Encoding: chunked\r\n";
    if (exchange->ranged)
        snprintf(range, sizeof range,
                 "Content-Range: bytes %" PRIu64 "-%" PRIu64 "/%" PRIu64 "\r\n", first, end - 1,
                 size);
    if (!exchange->versionless)
        snprintf(version, sizeof version, "ETag: \"%jx-%jx-%lx\"\r\n", (uintmax_t)facts.st_ino,
                 (uintmax_t)facts.st_mtim.tv_sec, facts.st_mtim.tv_nsec);
    if (!exchange->chunked)
        snprintf(length, sizeof length, "Content-Length: %" PRIu64 "\r\n", end - first);
    dprintf(socket, "HTTP/1.1 %d X\r\n%s%s%s%s\r\n", exchange->ranged ? 206 : 200,
            exchange->headers, range, version, length);
    return send_body(socket, exchange, file, first, end - first);
}

static bool send_file(int socket, origin_exchange *exchange, const char *path) {
    int file = strstr(path, "..") || *path == '/' ? -1 : open(path, O_RDONLY);
    bool goes_on = send_open_file(socket, exchange, file);
    if (file >= 0)
        close(file);
    return goes_on;
}

/* ---- Listings ---- */

static int is_entry(const struct dirent *entry) {
    return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

/* Git's for JSON files; the others count as large. */
static void print_digest(FILE *out, const char *path, uint64_t size, bool large) {
    const struct nettle_hash *hash = large ? &nettle_sha256 : &nettle_sha1;
    struct sha256_ctx state;
    uint8_t bytes[65536];
    hash->init(&state);
    if (!large)
        hash->update(&state, (size_t)sprintf((char *)bytes, "blob %" PRIu64, size) + 1, bytes);
    int file = open(path, O_RDONLY);
    for (ssize_t count; (count = read(file, bytes, sizeof bytes)) > 0;)
        hash->update(&state, (size_t)count, bytes);
    close(file);
    hash->digest(&state, hash->digest_size, bytes);
    for (unsigned i = 0; i < hash->digest_size; i++)
        fprintf(out, "%02x", bytes[i]);
}

typedef struct hub_listing {
    FILE *out;
    size_t skipped; /* of each path, the repository's folder */
    bool tree, bare;
    int seen, from, until;
} hub_listing;

static void list_hub_file(hub_listing *listing, const char *path, uint64_t size) {
    FILE *out = listing->out;
    bool large = !strstr(path, ".json"), tree = listing->tree;
    fprintf(out, "%s{\"%s\": \"%s\"", listing->seen > listing->from ? "," : "",
            tree ? "path" : "rfilename", path + listing->skipped);
    if (!listing->bare) {
        fprintf(out, ", %s\"size\": %" PRIu64 ", \"%s\": \"", large ? "\"lfs\": {" : "", size,
                tree    ? "oid"
                : large ? "sha256"
                        : "blobId");
        print_digest(out, path, size, large);
        fputs(large ? "\"}" : "\"", out);
    }
    fputs("}", out);
}

static void list_hub_folder(hub_listing *listing, const char *folder) {
    struct dirent **entries = NULL;
    int count = scandir(folder, &entries, is_entry, alphasort);
    for (int i = 0; i < count; free(entries[i++])) {
        char path[4096];
        struct stat facts;
        snprintf(path, sizeof path, "%s/%s", folder, entries[i]->d_name);
        if (stat(path, &facts) != 0 || S_ISDIR(facts.st_mode)) {
            list_hub_folder(listing, path);
            continue;
        }
        if (listing->seen >= listing->from && listing->seen < listing->until)
            list_hub_file(listing, path, (uint64_t)facts.st_size);
        listing->seen++;
    }
    free(entries);
}

static int list_repository(origin_exchange *exchange, char *name, FILE *out) {
    char *route = name + strcspn(name, "/"), cursor[2048];
    *route++ = '\0';
    bool tree = strncmp(route, "tree/", 5) == 0;
    const char *revision = route + strcspn(route, "/") + 1;
    if (access(name, F_OK) != 0) {
        strcpy(exchange->headers, "X-Error-Code: RepoNotFound\r\n");
        return 401;
    }
    if (strcmp(revision, "main") != 0 && strcmp(revision, "refs/pr/1") != 0 &&
        strcmp(revision, ORIGIN_COMMIT) != 0) {
        strcpy(exchange->headers, "X-Error-Code: RevisionNotFound\r\n");
        return 404;
    }
    parameter(exchange, "cursor=", cursor);
    int from = (int)strtol(cursor, NULL, 10);
    hub_listing listing = {out,
                           strlen(name) + 1,
                           tree,
                           exchange->bare && !tree,
                           0,
                           from,
                           tree ? from + KEYS_PER_PAGE : INT32_MAX};
    fputs(tree ? "[" : "{\"sha\": \"" ORIGIN_COMMIT "\", \"siblings\": [", out);
    list_hub_folder(&listing, name);
    fputs(tree ? "]" : "]}", out);
    if (listing.seen > listing.until)
        snprintf(exchange->headers, sizeof exchange->headers,
                 "Link: <%s/hub/api/models/org/%.99s/%.99s?cursor=%d>; rel=\"next\"\r\n", self->url,
                 name, route, listing.until);
    return 200;
}

static void print_key(FILE *out, const char *prefix, const char *name) {
    for (const char *text = prefix; text; text = text == prefix ? name : NULL)
        for (const char *next = text; *next; next++)
            fprintf(out, strchr("&<", *next) ? "&#%d;" : "%c", *next);
}

static int list_bucket(const origin_exchange *exchange, const char *bucket, FILE *out) {
    char prefix[2048], token[2048], folder[4200];
    if (access(bucket, F_OK) != 0) {
        fputs("<Error><Code>NoSuchBucket</Code></Error>", out);
        return 404;
    }
    parameter(exchange, "prefix=", prefix);
    parameter(exchange, "continuation-token=", token);
    if (snprintf(folder, sizeof folder, "%s/%s", bucket, prefix) >= (int)sizeof folder)
        return 400;
    struct dirent **entries = NULL;
    int count = scandir(folder, &entries, is_entry, alphasort);
    int from = strncmp(token, "a+b/=", 5) == 0 ? (int)strtol(token + 5, NULL, 10) : 0;
    fputs("<?xml version=\"1.0\"?>\n<ListBucketResult><Prefix>", out);
    print_key(out, prefix, NULL);
    fputs("</Prefix>", out);
    for (int i = 0; i < count; free(entries[i++])) {
        bool is_folder = entries[i]->d_type == DT_DIR;
        if (i < from || i >= from + KEYS_PER_PAGE)
            continue;
        fputs(is_folder ? "<CommonPrefixes><Prefix>" : "<Contents><Key>", out);
        print_key(out, prefix, entries[i]->d_name);
        fputs(is_folder ? "/</Prefix></CommonPrefixes>" : "</Key></Contents>", out);
    }
    free(entries);
    if (from + KEYS_PER_PAGE < count)
        fprintf(out,
                "<IsTruncated>true</IsTruncated><NextContinuationToken>a+b/=%d"
                "</NextContinuationToken>",
                from + KEYS_PER_PAGE);
    fputs("</ListBucketResult>", out);
    return 200;
}

/* ---- Connections ---- */

static char *after(char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

static bool answer(int socket, origin_exchange *exchange) {
    static const char resolve[] = "/resolve/" ORIGIN_COMMIT;
    char *path = exchange->path, *repository = after(path, "/hub/api/models/org/");
    char *bucket = after(path, "/s3/"), *in_hub = after(path, "/hub/org/");
    if (exchange->status)
        return send_text(socket, exchange, exchange->status, exchange->body);
    if (repository || (bucket && strstr(exchange->query, "list-type=2"))) {
        char *body;
        size_t size;
        FILE *out = open_memstream(&body, &size);
        int status = repository ? list_repository(exchange, repository, out)
                                : list_bucket(exchange, bucket, out);
        fclose(out);
        bool goes_on = send_text(socket, exchange, status, body);
        free(body);
        return goes_on;
    }
    char *middle = in_hub ? strstr(in_hub, resolve) : NULL;
    if (middle)
        memmove(middle, middle + strlen(resolve), strlen(middle + strlen(resolve)) + 1);
    return send_file(socket, exchange, middle ? in_hub : bucket ? bucket : path + 1);
}

static bool receive(int socket, origin_exchange *exchange) {
    char *request = exchange->request;
    for (size_t length = 0, wanted = SIZE_MAX; length < wanted;) {
        ssize_t count = read(socket, request + length, sizeof exchange->request - 1 - length);
        if (count <= 0)
            return false;
        length += (size_t)count;
        const char *end = strstr(request, "\r\n\r\n"),
                   *stated = strstr(request, "Content-Length: ");
        if (end)
            wanted = (size_t)(end + 4 - request) + (stated ? strtoul(stated + 16, NULL, 10) : 0);
    }
    const char *target = request + strcspn(request, " ") + 1;
    if (strncmp(target, "http://", 7) == 0) /* as to a proxy */
        target += 7 + strcspn(target + 7, "/");
    size_t length = strcspn(target, " ?");
    if (strcspn(target, " ") >= sizeof exchange->path)
        return false;
    unescape(exchange->path, target, length);
    memcpy(exchange->query, target + length, strcspn(target + length, " "));
    char *range = strstr(request, "\nRange: bytes=");
    exchange->ranged = range;
    if (range) {
        exchange->first = strtoull(range + strlen("\nRange: bytes="), &range, 10);
        exchange->last = strtoull(range + 1, NULL, 10);
    }
    return true;
}

static void *converse(void *argument) {
    int socket = *(int *)argument;
    free(argument);
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    for (bool goes_on = true; goes_on;) {
        origin_exchange exchange = {.origin = self, .cut_after = UINT64_MAX};
        if (!receive(socket, &exchange))
            break;
        exchange.number = atomic_fetch_add(&self->requests, 1) + 1;
        if (log_descriptor >= 0 &&
            write(log_descriptor, exchange.request, strlen(exchange.request)) < 0)
            abort();
        if (self_hook)
            self_hook(&exchange);
        if (exchange.delay_milliseconds)
            usleep((useconds_t)exchange.delay_milliseconds * 1000);
        goes_on = answer(socket, &exchange);
    }
    close(socket);
    return NULL;
}

static _Noreturn void serve(int listener) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGALRM, SIG_DFL);
    alarm(LIFETIME_SECONDS);
    for (;;) {
        int *socket = malloc(sizeof *socket);
        pthread_t thread;
        if (!socket || (*socket = accept(listener, NULL, NULL)) < 0 ||
            pthread_create(&thread, NULL, converse, socket) != 0)
            abort();
        atomic_fetch_add(&self->connections, 1);
        pthread_detach(thread);
    }
}

origin *start_origin(const char *address, origin_hook *hook, bool logs) {
    origin *made =
        mmap(NULL, sizeof *made, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    struct sockaddr_in place = {.sin_family = AF_INET, .sin_addr.s_addr = inet_addr(address)};
    socklen_t length = sizeof place;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (made == MAP_FAILED || listener < 0 || bind(listener, (void *)&place, length) != 0 ||
        listen(listener, 512) != 0 || getsockname(listener, (void *)&place, &length) != 0)
        abort();
    made->port = ntohs(place.sin_port);
    snprintf(made->url, sizeof made->url, "http://%s:%d", address, made->port);
    snprintf(made->log, sizeof made->log, "%s-%d.log", address, made->port);
    int log = logs ? open(made->log, O_WRONLY | O_CREAT | O_APPEND, 0666) : -1;
    pid_t child = fork();
    if (child < 0)
        abort();
    if (child == 0) {
        self = made;
        self_hook = hook;
        log_descriptor = log;
        serve(listener);
    }
    close(listener);
    if (log >= 0)
        close(log);
    return made;
}
