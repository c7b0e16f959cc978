/* The pickle's stack machine. */
#include "host/base/checked.h"
#include "host/base/text.h"
#include "host/formats/limits.h"
#include "host/formats/torch/pickle_machine.h"

#include <inttypes.h>
#include <stdalign.h>
#include <stdlib.h>

enum { SLOT_BYTES = sizeof(void *) };

void ldr_unpickler_describe(const ldr_unpickler *machine, const char *cause) {
    ldr_error_set(machine->error, LDR_ERROR_MODEL,
                  "%s is damaged: its pickle has %s before byte %" PRIu64
                  ". Download or copy it again",
                  machine->cursor->source->path, cause, machine->cursor->position);
}

static ldr_status check_limit(const ldr_unpickler *machine, uint64_t used, int limit,
                              const char *unit) {
    if (used <= (uint64_t)limit)
        return LDR_OK;
    return ldr_fail(machine->error, LDR_ERROR_MODEL,
                    "%s: its pickle is too large: it passes the limit of %d %s. Save the weights "
                    "alone, or as safetensors",
                    machine->cursor->source->path, limit, unit);
}

ldr_status ldr_unpickler_step(ldr_unpickler *machine) {
    return check_limit(machine, ++machine->steps, LDR_MAX_PICKLE_STEPS, "steps");
}

static ldr_status spend(ldr_unpickler *machine, uint64_t bytes) {
    machine->pickle->memory += bytes;
    return check_limit(machine, machine->pickle->memory, LDR_MAX_PICKLE_MEMORY, "bytes of memory");
}

ldr_status ldr_unpickler_allocate(ldr_unpickler *machine, size_t bytes, void *pointer) {
    LDR_TRY(spend(machine, ldr_round_up(bytes, alignof(max_align_t))));
    void *memory = ldr_arena_alloc(&machine->pickle->arena, bytes, 1);
    memcpy(pointer, &memory, sizeof memory);
    return memory ? LDR_OK : ldr_out_of_memory(machine->error);
}

ldr_status ldr_unpickler_new(ldr_unpickler *machine, ldr_pickled value, ldr_pickled **made) {
    LDR_TRY(ldr_unpickler_allocate(machine, sizeof value, made));
    **made = value;
    return LDR_OK;
}

/* ---- The stack ---- */

static ldr_status push(ldr_unpickler *machine, ldr_pickled *value) {
    LDR_TRY(check_limit(machine, machine->stack.count, LDR_MAX_PICKLE_STACK, "pending values"));
    return LDR_PUSH(&machine->stack, value) ? LDR_OK : ldr_out_of_memory(machine->error);
}

static ldr_status push_mark(ldr_unpickler *machine) {
    LDR_TRY(check_limit(machine, machine->marks.count, LDR_MAX_PICKLE_STACK, "nested values"));
    return LDR_PUSH(&machine->marks, machine->stack.count) ? LDR_OK
                                                           : ldr_out_of_memory(machine->error);
}

static size_t above_mark(const ldr_unpickler *machine) {
    return machine->stack.count -
           (machine->marks.count > 0 ? machine->marks.items[machine->marks.count - 1] : 0);
}

/* Values taken off the stack. They last until the next push. */
typedef struct operands {
    ldr_pickled **values;
    size_t count;
} operands;

enum { TO_MARK = -1 };

static ldr_status take(ldr_unpickler *machine, int count, operands *taken) {
    size_t available = above_mark(machine);
    if (count == TO_MARK ? machine->marks.count == 0 : (size_t)count > available)
        return ldr_unpickler_damaged(machine, "an operation without its operands");
    machine->marks.count -= count == TO_MARK;
    taken->count = count == TO_MARK ? available : (size_t)count;
    machine->stack.count -= taken->count;
    taken->values = machine->stack.items + machine->stack.count;
    return LDR_OK;
}

static ldr_status peek(ldr_unpickler *machine, ldr_pickled **top) {
    operands taken;
    LDR_TRY(take(machine, 1, &taken));
    machine->stack.count++;
    *top = taken.values[0];
    return LDR_OK;
}

/* ---- Containers ---- */

static ldr_status append(ldr_unpickler *machine, ldr_pickled *container, operands added) {
    if (container->kind == LDR_PICKLED_DICT && added.count % 2 != 0)
        return ldr_unpickler_damaged(machine, "a key without a value");
    if (added.count == 0)
        return LDR_OK;
    if (container->count + added.count > container->capacity) {
        size_t capacity = LDR_MAX(container->count + added.count, 2 * container->capacity);
        ldr_pickled **items;
        LDR_TRY(ldr_unpickler_allocate(machine, capacity * SLOT_BYTES, &items));
        if (container->count > 0)
            memcpy(items, container->items, container->count * SLOT_BYTES);
        container->items = items;
        container->capacity = capacity;
    }
    memcpy(container->items + container->count, added.values, added.count * SLOT_BYTES);
    container->count += added.count;
    return LDR_OK;
}

static ldr_status new_container(ldr_unpickler *machine, ldr_pickled_kind kind, operands items,
                                ldr_pickled **container) {
    LDR_TRY(ldr_unpickler_new(machine, (ldr_pickled){.kind = kind, .items = NULL}, container));
    return append(machine, *container, items);
}

static ldr_status collect(ldr_unpickler *machine, ldr_pickled_kind kind, int count) {
    operands items;
    ldr_pickled *container;
    LDR_TRY(take(machine, count, &items));
    LDR_TRY(new_container(machine, kind, items, &container));
    return push(machine, container);
}

static ldr_status extend(ldr_unpickler *machine, ldr_pickled_kind kind, int count) {
    operands items;
    ldr_pickled *container;
    LDR_TRY(take(machine, count, &items));
    LDR_TRY(peek(machine, &container));
    if (container->kind == LDR_PICKLED_OBJECT) /* a subclass, such as defaultdict */
        *container = (ldr_pickled){.kind = kind, .items = NULL};
    if (container->kind != kind)
        return ldr_unpickler_damaged(machine, "items for a value that holds none");
    return append(machine, container, items);
}

static ldr_status make_reference(ldr_unpickler *machine) {
    ldr_pickled *reference;
    LDR_TRY(collect(machine, LDR_PICKLED_REFERENCE, 1));
    LDR_TRY(peek(machine, &reference));
    LDR_TRY(spend(machine, SLOT_BYTES));
    return LDR_PUSH(&machine->pickle->references, reference) ? LDR_OK
                                                             : ldr_out_of_memory(machine->error);
}

/* ---- Calls, which are recorded and never made ---- */

/* Python 2 passed the items as a list of pairs. */
static ldr_status push_ordered_dict(ldr_unpickler *machine, const ldr_pickled *pairs) {
    ldr_pickled *dict;
    LDR_TRY(new_container(machine, LDR_PICKLED_DICT, (operands){0}, &dict));
    for (size_t i = 0; i < ldr_pickled_length(pairs); i++) {
        if (ldr_pickled_length(pairs->items[i]) != 2)
            return ldr_unpickler_damaged(machine, "a key without a value");
        LDR_TRY(append(machine, dict, (operands){pairs->items[i]->items, 2}));
    }
    return push(machine, dict);
}

static ldr_status push_call(ldr_unpickler *machine, ldr_pickled *callable, ldr_pickled *arguments) {
    if (arguments->kind != LDR_PICKLED_TUPLE)
        return ldr_unpickler_damaged(machine, "a call without arguments");
    const char *name = callable->kind == LDR_PICKLED_GLOBAL ? callable->string.text : "";
    if (ldr_equal(name, "collections.OrderedDict"))
        return push_ordered_dict(machine, ldr_pickled_at(arguments, 0));
    /* How protocols 0 and 1 store a subclass of dict. */
    if (ldr_equal(name, "copy_reg._reconstructor") &&
        ldr_pickled_is(ldr_pickled_at(arguments, 2), LDR_PICKLED_DICT))
        return push(machine, arguments->items[2]);
    ldr_pickled *object, call = {.kind = LDR_PICKLED_OBJECT, .call = {callable, arguments, NULL}};
    LDR_TRY(ldr_unpickler_new(machine, call, &object));
    return push(machine, object);
}

/* The callable, its arguments and, with a count of 3, its keywords. */
static ldr_status reduce(ldr_unpickler *machine, int count) {
    operands taken;
    LDR_TRY(take(machine, count, &taken));
    return push_call(machine, taken.values[0], taken.values[1]);
}

/* Python 2's old classes: the arguments follow a mark, and the class a line or that mark. */
static ldr_status instantiate(ldr_unpickler *machine, bool class_is_named) {
    ldr_pickled *callable = NULL, *arguments;
    operands taken;
    if (class_is_named)
        LDR_TRY(ldr_unpickle_global(machine, &callable));
    LDR_TRY(take(machine, TO_MARK, &taken));
    if (!callable && taken.count == 0)
        return ldr_unpickler_damaged(machine, "an object without a class");
    if (!callable) {
        callable = *taken.values++;
        taken.count--;
    }
    LDR_TRY(new_container(machine, LDR_PICKLED_TUPLE, taken, &arguments));
    return push_call(machine, callable, arguments);
}

static ldr_status build(ldr_unpickler *machine) {
    operands state;
    ldr_pickled *object;
    LDR_TRY(take(machine, 1, &state));
    LDR_TRY(peek(machine, &object));
    if (object->kind == LDR_PICKLED_OBJECT)
        object->call.state = state.values[0];
    return LDR_OK;
}

static ldr_status name_from_stack(ldr_unpickler *machine) {
    operands words;
    ldr_pickled *global;
    LDR_TRY(take(machine, 2, &words));
    const char *module = ldr_pickled_text(words.values[0]),
               *name = ldr_pickled_text(words.values[1]);
    if (!module || !name)
        return ldr_unpickler_damaged(machine, "a class without a name");
    LDR_TRY(ldr_unpickler_name(machine, module, name, &global));
    return push(machine, global);
}

/* ---- The memo ---- */

enum { ON_A_LINE = 0 };

static ldr_status read_index(ldr_unpickler *machine, size_t width, uint64_t *index) {
    if (width != ON_A_LINE)
        return ldr_cursor_number(machine->cursor, width, index, machine->error);
    ldr_pickled *number;
    LDR_TRY(ldr_unpickle_decimal(machine, &number));
    *index = (uint64_t)number->integer;
    return LDR_OK;
}

static ldr_status remember(ldr_unpickler *machine, uint64_t index) {
    /* Writers count up. Without this, one opcode could claim gigabytes. */
    enum { LARGEST_GAP = 1 << 16 };
    if (index > machine->memo.count + LARGEST_GAP)
        return ldr_unpickler_damaged(machine, "a memo index far past the others");
    while (machine->memo.count <= index) {
        LDR_TRY(spend(machine, SLOT_BYTES));
        if (!LDR_PUSH(&machine->memo, NULL))
            return ldr_out_of_memory(machine->error);
    }
    return peek(machine, &machine->memo.items[index]);
}

static ldr_status put(ldr_unpickler *machine, size_t width) {
    uint64_t index;
    LDR_TRY(read_index(machine, width, &index));
    return remember(machine, index);
}

static ldr_status get(ldr_unpickler *machine, size_t width) {
    uint64_t index;
    LDR_TRY(read_index(machine, width, &index));
    if (index >= machine->memo.count || !machine->memo.items[index])
        return ldr_unpickler_damaged(machine, "a reference to nothing");
    return push(machine, machine->memo.items[index]);
}

/* ---- Running ---- */

static ldr_status check_protocol(ldr_unpickler *machine) {
    uint64_t protocol;
    LDR_TRY(ldr_cursor_number(machine->cursor, 1, &protocol, machine->error));
    if (protocol <= 5)
        return LDR_OK;
    return ldr_fail(machine->error, LDR_ERROR_MODEL,
                    "%s uses pickle protocol %" PRIu64 "; only 0 to 5 are supported",
                    machine->cursor->source->path, protocol);
}

static ldr_status push_literal(ldr_unpickler *machine, int opcode) {
    ldr_pickled *value = NULL;
    LDR_TRY(ldr_unpickle_literal(machine, opcode, &value));
    return value ? push(machine, value) : ldr_unpickler_damaged(machine, "an unknown opcode");
}

static ldr_status execute(ldr_unpickler *machine, int opcode) {
    ldr_pickled *top;
    operands dropped;
    switch (opcode) {
    case 0x80: /* PROTO */
        return check_protocol(machine);
    case 0x95: /* FRAME, a hint for buffering */
        return ldr_cursor_skip(machine->cursor, 8, machine->error);
    case 0x98: /* READONLY_BUFFER */
        return LDR_OK;
    case '(': /* MARK */
        return push_mark(machine);
    case '0': /* POP */
        return take(machine, above_mark(machine) > 0 ? 1 : TO_MARK, &dropped);
    case '1': /* POP_MARK */
        return take(machine, TO_MARK, &dropped);
    case '2': /* DUP */
        LDR_TRY(peek(machine, &top));
        return push(machine, top);
    case ')': /* EMPTY_TUPLE */
        return collect(machine, LDR_PICKLED_TUPLE, 0);
    case 0x85: /* TUPLE1 */
    case 0x86: /* TUPLE2 */
    case 0x87: /* TUPLE3 */
        return collect(machine, LDR_PICKLED_TUPLE, opcode - 0x84);
    case 't': /* TUPLE */
        return collect(machine, LDR_PICKLED_TUPLE, TO_MARK);
    case ']': /* EMPTY_LIST */
    case 'l': /* LIST */
        return collect(machine, LDR_PICKLED_LIST, opcode == 'l' ? TO_MARK : 0);
    case '}': /* EMPTY_DICT */
    case 'd': /* DICT */
        return collect(machine, LDR_PICKLED_DICT, opcode == 'd' ? TO_MARK : 0);
    case 0x8F: /* EMPTY_SET */
    case 0x91: /* FROZENSET */
        return collect(machine, LDR_PICKLED_SET, opcode == 0x91 ? TO_MARK : 0);
    case 'a': /* APPEND */
    case 'e': /* APPENDS */
        return extend(machine, LDR_PICKLED_LIST, opcode == 'e' ? TO_MARK : 1);
    case 's': /* SETITEM */
    case 'u': /* SETITEMS */
        return extend(machine, LDR_PICKLED_DICT, opcode == 'u' ? TO_MARK : 2);
    case 0x90: /* ADDITEMS */
        return extend(machine, LDR_PICKLED_SET, TO_MARK);
    case 'R':  /* REDUCE */
    case 0x81: /* NEWOBJ */
        return reduce(machine, 2);
    case 0x92: /* NEWOBJ_EX */
        return reduce(machine, 3);
    case 'i': /* INST */
    case 'o': /* OBJ */
        return instantiate(machine, opcode == 'i');
    case 'b': /* BUILD */
        return build(machine);
    case 0x93: /* STACK_GLOBAL */
        return name_from_stack(machine);
    case 'P': /* PERSID */
        LDR_TRY(push_literal(machine, opcode));
        return make_reference(machine);
    case 'Q': /* BINPERSID */
        return make_reference(machine);
    case 0x94: /* MEMOIZE */
        return remember(machine, machine->memo.count);
    case 'p': /* PUT */
        return put(machine, ON_A_LINE);
    case 'q': /* BINPUT */
        return put(machine, 1);
    case 'r': /* LONG_BINPUT */
        return put(machine, 4);
    case 'g': /* GET */
        return get(machine, ON_A_LINE);
    case 'h': /* BINGET */
        return get(machine, 1);
    case 'j': /* LONG_BINGET */
        return get(machine, 4);
    default:
        return push_literal(machine, opcode);
    }
}

static ldr_status run(ldr_unpickler *machine, ldr_pickled **value) {
    if (!ldr_list_reserve(&machine->stack.items, &machine->stack.capacity, 1, SLOT_BYTES))
        return ldr_out_of_memory(machine->error);
    for (;;) {
        unsigned char opcode;
        LDR_TRY(ldr_unpickler_step(machine));
        LDR_TRY(ldr_cursor_read(machine->cursor, &opcode, 1, machine->error));
        if (opcode == '.') /* STOP */
            return peek(machine, value);
        LDR_TRY(execute(machine, opcode));
    }
}

ldr_status ldr_pickle_read(ldr_pickle *pickle, ldr_cursor *cursor, ldr_pickled **value,
                           ldr_error *error) {
    ldr_unpickler machine = {.pickle = pickle, .cursor = cursor, .error = error};
    *value = NULL;
    ldr_status status = run(&machine, value);
    free(machine.stack.items);
    free(machine.memo.items);
    free(machine.marks.items);
    free(machine.line.items);
    return status;
}

void ldr_pickle_free(ldr_pickle *pickle) {
    free(pickle->references.items);
    ldr_arena_free(&pickle->arena);
    *pickle = (ldr_pickle){0};
}
