/* Plans a load within the room that the server has, or could make by evicting idle models. */
#ifndef LDR_SERVER_PLACEMENT_H
#define LDR_SERVER_PLACEMENT_H

#include "host/server/recipe.h"

/* What the server holds on each device. */
typedef struct holdings {
    footprint idle;    /* could be evicted */
    footprint kept;    /* attached or pinned */
    footprint loading; /* promised to loads under way, which may not have taken it yet */
} holdings;

typedef struct placement {
    /* From the loop, when placing starts */
    holdings before;
    footprint released_before;

    ldr_plan *plan;
    footprint allocated;
    footprint wanted; /* that, and the reserve that was asked for */
    footprint limit;  /* the most that the server may hold, this load included */
    json_t *warnings; /* of planning and loading; each request has those of opening */
    bool changed;     /* the files are no longer those of the recipe */
} placement;

/* May block. The caller frees the plan after a failure too. */
ldr_status placement_make(const server_policy *policy, const recipe *wish, placement *self,
                          ldr_error *error);

#endif
