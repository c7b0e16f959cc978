#include "host/storage/remote/client.h"

#include "host/base/loop.h"

#include <stdlib.h>

enum { TICK_MILLISECONDS = 20, KEPT_CONNECTIONS = 64 };

typedef struct watched_socket {
    uv_poll_t poll;
    curl_socket_t socket;
} watched_socket;

static void act(uv_loop_t *loop, curl_socket_t socket, int events) {
    const ldr_client *client = loop->data;
    int running;
    ldr_curl.multi_socket_action(client->multi, socket, events, &running);
    uv_stop(loop); /* or a turn that began with a timer would go on to wait */
}

static void on_ready(uv_poll_t *poll, int failure, int events) {
    /* On a failure, reading or writing is what tells libcurl the cause. */
    act(poll->loop, ((watched_socket *)poll)->socket,
        (failure || (events & UV_READABLE) ? CURL_CSELECT_IN : 0) |
            (failure || (events & UV_WRITABLE) ? CURL_CSELECT_OUT : 0));
}

static void on_curl_timer(uv_timer_t *timer) {
    act(timer->loop, CURL_SOCKET_TIMEOUT, 0);
}

static void on_tick(uv_timer_t *timer) {
    uv_stop(timer->loop);
}

static void free_watched(uv_handle_t *poll) {
    free(poll);
}

/* A socket that cannot be watched stalls, and its request is retried. */
static int watch_socket(CURL *easy, curl_socket_t socket, int what, void *context, void *known) {
    (void)easy;
    ldr_client *client = context;
    watched_socket *watched = known;
    if (what == CURL_POLL_REMOVE) {
        if (watched)
            uv_close((uv_handle_t *)&watched->poll, free_watched);
        return 0;
    }
    if (!watched) {
        watched = malloc(sizeof *watched);
        if (!watched || uv_poll_init_socket(&client->loop, &watched->poll, socket) != 0) {
            free(watched);
            return 0;
        }
        watched->socket = socket;
        ldr_curl.multi_assign(client->multi, socket, watched);
    }
    uv_poll_start(&watched->poll,
                  (what & CURL_POLL_IN ? UV_READABLE : 0) |
                      (what & CURL_POLL_OUT ? UV_WRITABLE : 0),
                  on_ready);
    return 0;
}

static int set_timer(CURLM *multi, long milliseconds, void *context) {
    (void)multi;
    ldr_client *client = context;
    uv_update_time(&client->loop);
    if (milliseconds < 0)
        uv_timer_stop(&client->curl_timer);
    else
        uv_timer_start(&client->curl_timer, on_curl_timer, (uint64_t)milliseconds, 0);
    return 0;
}

ldr_status ldr_client_new(ldr_client **client, ldr_error *error) {
    *client = NULL;
    ldr_client *made = calloc(1, sizeof *made);
    if (!made)
        return ldr_out_of_memory(error);
    int failure = ldr_loop_start(&made->loop);
    if (failure) {
        free(made);
        return ldr_loop_failure(failure, error);
    }
    made->loop.data = made;
    uv_timer_init(&made->loop, &made->curl_timer);
    uv_timer_init(&made->loop, &made->tick);
    uv_timer_start(&made->tick, on_tick, TICK_MILLISECONDS, TICK_MILLISECONDS);
    made->multi = ldr_curl.multi_init();
    if (!made->multi) {
        ldr_client_free(made);
        return ldr_out_of_memory(error);
    }
    ldr_curl.multi_setopt(made->multi, CURLMOPT_SOCKETFUNCTION, watch_socket);
    ldr_curl.multi_setopt(made->multi, CURLMOPT_SOCKETDATA, made);
    ldr_curl.multi_setopt(made->multi, CURLMOPT_TIMERFUNCTION, set_timer);
    ldr_curl.multi_setopt(made->multi, CURLMOPT_TIMERDATA, made);
    ldr_curl.multi_setopt(made->multi, CURLMOPT_MAXCONNECTS, (long)KEPT_CONNECTIONS);
    *client = made;
    return LDR_OK;
}

void ldr_client_turn(ldr_client *client) {
    uv_run(&client->loop, UV_RUN_ONCE);
}

static void close_handle(uv_handle_t *handle, void *unused) {
    (void)unused;
    if (!uv_is_closing(handle))
        uv_close(handle, handle->type == UV_POLL ? free_watched : NULL);
}

void ldr_client_free(ldr_client *client) {
    if (client->multi)
        ldr_curl.multi_cleanup(client->multi);
    uv_walk(&client->loop, close_handle, NULL);
    uv_run(&client->loop, UV_RUN_DEFAULT);
    uv_loop_close(&client->loop);
    free(client);
}
