#include "kernels/cpu/float_mode.h"
#include "kernels/cpu/steps.h"
#include "tests/support/copies.h"
#include "tests/support/support.h"

#include <fenv.h>
#include <stdlib.h>

#define F16 LDR_ELEMENT_F16
#define BF16 LDR_ELEMENT_BF16
#define F32 LDR_ELEMENT_F32
#define F64 LDR_ELEMENT_F64

static ldr_copy matrix(const void *source, int64_t rows, int64_t columns, ldr_element from,
                       ldr_element to) {
    return (ldr_copy){.source = source,
                      .rows = rows,
                      .columns = columns,
                      .source_strides = {columns, 1},
                      .destination_strides = {columns, 1},
                      .source_type = from,
                      .destination_type = to};
}

static uint64_t cast_one(ldr_element from, uint64_t bits, ldr_element to, bool *overflowed) {
    uint64_t result = 0;
    ldr_copy copy = matrix(&bits, 1, 1, from, to);
    copy.destination = &result;
    *overflowed = ldr_copy_reference(&copy);
    return result;
}

START_TEST(reference_gives_known_bits) {
    static const struct {
        ldr_element from, to;
        uint64_t bits, expected;
        bool overflows;
    } cases[] = {
        {F32, F16, 0x3f800000, 0x3c00, false},
        {F32, F16, 0x3f801000, 0x3c00, false}, /* ties go to even */
        {F32, F16, 0x3f803000, 0x3c02, false},
        {F32, F16, 0x477fefff, 0x7bff, false},
        {F32, F16, 0xc77ff000, 0xfc00, true},
        {F32, F16, 0x33000000, 0x0000, false}, /* half the least subnormal */
        {F32, F16, 0xb3000001, 0x8001, false},
        {F32, F16, 0x387fe000, 0x0400, false},
        {F32, F16, 0xff800000, 0xfc00, false}, /* already infinite */
        {F32, F16, 0xff800001, 0x7e00, false},
        {F32, BF16, 0x3f808000, 0x3f80, false},
        {F32, BF16, 0x3f818000, 0x3f82, false},
        {F32, BF16, 0x00018000, 0x0002, false},
        {F32, BF16, 0x7f7f8000, 0x7f80, true},
        {F32, BF16, 0xffffffff, 0x7fc0, false},
        {BF16, F16, 0x4780, 0x7c00, true},
        {F16, F32, 0x8001, 0xb3800000, false},
        {F16, F32, 0x7c01, 0x7fc00000, false},
        {F16, F16, 0xfc01, 0xfc01, false},             /* no cast: the payload stays */
        {F64, F16, 0x3ff0020000000001, 0x3c00, false}, /* rounded twice, as in PyTorch */
        {F64, F32, 0x47effffff0000000, 0x7f800000, true},
        {F64, BF16, 0xfe37e43c8800759c, 0xff80, true},
        {F32, F64, 0x00000001, 0x36a0000000000000, false},
    };
    for (size_t i = 0; i < LDR_COUNT(cases); i++) {
        bool overflowed;
        uint64_t bits = cast_one(cases[i].from, cases[i].bits, cases[i].to, &overflowed);
        ck_assert_msg(bits == cases[i].expected && overflowed == cases[i].overflows,
                      "case %zu gave %llx", i, (unsigned long long)bits);
    }
}
END_TEST

START_TEST(doubles_convert_as_the_processor_does) {
    uint64_t seed = 1;
    for (int i = 0; i < 300000; i++) {
        uint64_t exponent = (uint64_t)random_between(&seed, 860, 1160) << 52;
        uint64_t bits = (random_next(&seed) & ~((uint64_t)0x7ff << 52)) | exponent, widened_bits;
        bits &= ~(uint64_t)0 << random_between(&seed, 0, 52); /* makes ties */
        double wide;
        memcpy(&wide, &bits, sizeof wide);
        float narrow = (float)wide;
        double widened = narrow;
        uint32_t narrow_bits;
        memcpy(&narrow_bits, &narrow, sizeof narrow);
        memcpy(&widened_bits, &widened, sizeof widened);
        if (ldr_f64_to_f32(bits) != narrow_bits || ldr_f32_to_f64(narrow_bits) != widened_bits)
            ck_abort_msg("%a", wide);
    }
}
END_TEST

START_TEST(update_follows_its_formula) {
    const float source[] = {1, 2, 3, 4}, rows[] = {1, 2, 3, 4}, columns[] = {5, 6, 0, 7, 8};
    const float row_gains[] = {1, 2}, column_gains[] = {-1, 0.5F};
    float result[4] = {0};
    ldr_copy copy = matrix(source, 2, 2, F32, F32);
    copy.destination = result;
    copy.update = (ldr_update){2, rows, columns, 2, 3, row_gains, column_gains, 0.5F};
    ck_assert(!ldr_copy_reference(&copy));
    const float expected[] = {-14, 8.5F, -44, 26};
    for (int i = 0; i < 4; i++)
        ck_assert_float_eq(result[i], expected[i]);
}
END_TEST

/* Each value fills a vector in a copy of its own, since one infinity would send all of its tile to
 * the reference, and hide what the vector code does with the others. */
static void compare_one_value(ldr_element from, uint32_t bits, ldr_element to) {
    uint32_t source[32], expected[32] = {0};
    for (int64_t i = 0; i < 32; i++)
        memcpy((char *)source + i * ldr_element_bytes(from), &bits, ldr_element_bytes(from));
    ldr_copy copy = matrix(source, 1, 32, from, to);
    copy.destination = expected;
    bool overflowed = ldr_copy_reference(&copy);
    for (size_t i = 0; ldr_usable_steps()[i]; i++) {
        uint32_t actual[32] = {0};
        copy.destination = actual;
        if (ldr_copy_with(ldr_usable_steps()[i], &copy) != overflowed ||
            memcmp(actual, expected, sizeof actual) != 0)
            ck_abort_msg("kernel %zu casts %x wrongly from type %d to %d", i, bits, from, to);
    }
}

START_TEST(every_16_bit_value) {
    static uint16_t values[1 << 16];
    ldr_element from = _i % 2 ? F16 : BF16, to = (ldr_element)(_i / 2);
    for (uint32_t bits = 0; bits < LDR_COUNT(values); bits++) {
        values[bits] = (uint16_t)bits;
        compare_one_value(from, bits, to);
    }
    ldr_copy transposed = matrix(values, 256, 256, from, to);
    transposed.destination_strides = (ldr_strides){1, 256};
    compare_with_reference(transposed, 0, "all values, transposed");
}
END_TEST

START_TEST(singles_around_every_tie) {
    ldr_element to = _i ? F16 : BF16;
    for (uint32_t bits = 0; bits < 0x8000; bits++) {
        uint32_t low = ldr_to_f32(to, bits), high = ldr_to_f32(to, bits + 1);
        for (uint32_t near = 0; near < 3; near++)
            compare_one_value(F32, (low + (high - low) / 2 + near - 1) | bits << 31, to);
    }
    compare_one_value(F32, ldr_overflow_threshold(to), to);
    compare_one_value(F32, ldr_overflow_threshold(to) - 1, to);
}
END_TEST

START_TEST(random_copies_match_the_reference) {
    for (uint64_t round = 0; round < 1200; round++) {
        uint64_t seed = round;
        ldr_copy copy = random_copy(&seed, round % 8 ? 80 : 300);
        size_t shift = (size_t)random_between(&seed, 0, 9), size = shift + ldr_source_span(&copy);
        char *source = malloc(size);
        fill_with_floats(&seed, source, size, round % 3 ? 0 : random_between(&seed, 1, 3000));
        copy.source = source + shift;
        int64_t misalignment = round % 2 ? 0 : random_between(&seed, 1, 40);
        misalignment *= ldr_element_bytes(copy.destination_type);
        compare_with_reference(copy, (size_t)misalignment, text_of("seed %d", (int)round));
        free(source);
    }
}
END_TEST

START_TEST(long_rows_match_the_reference) {
    enum { COLUMNS = 9001 };
    static float source[4 * COLUMNS];
    uint64_t seed = 1;
    fill_with_floats(&seed, source, sizeof source, 500);
    for (int variant = 0; variant < 36; variant++) {
        ldr_copy copy = matrix(source, 1 + variant / 18, COLUMNS, variant % 3, variant / 3 % 3);
        copy.source_strides.column = 1 + variant / 9 % 2;
        compare_with_reference(copy, 4, text_of("variant %d", variant));
    }
}
END_TEST

START_TEST(wide_transposes_match_the_reference) {
    enum { ROWS = 192, COLUMNS = 4300 };
    static float source[ROWS * COLUMNS];
    uint64_t seed = 1;
    fill_with_floats(&seed, source, sizeof source, _i % 2 ? 20000 : 0);
    ldr_copy copy = matrix(source, ROWS, COLUMNS, _i % 3, _i / 3);
    copy.destination_strides = (ldr_strides){1, ROWS};
    compare_with_reference(copy, 0, "aligned");
    compare_with_reference(copy, 12, "misaligned");
}
END_TEST

START_TEST(transposes_end_anywhere_in_a_strip) {
    enum { ROWS = 160, COLUMNS = 304 };
    static float source[ROWS * COLUMNS];
    uint64_t seed = 1;
    fill_with_floats(&seed, source, sizeof source, 0);
    for (int64_t rows = 16; rows <= ROWS; rows += 48)
        for (int64_t columns = 16; columns <= COLUMNS; columns += 16) {
            ldr_copy copy = matrix(source, rows, columns, _i % 3, _i / 3);
            copy.destination_strides = (ldr_strides){1, ROWS};
            compare_with_reference(copy, 0, text_of("%d by %d", (int)rows, (int)columns));
        }
}
END_TEST

START_TEST(long_runs_move_at_any_alignment) {
    static char source[(1 << 20) + 200];
    uint64_t seed = 1;
    fill_with_floats(&seed, source, sizeof source, 1);
    for (int64_t shift = 0; shift < 70; shift += 23) {
        ldr_copy copy =
            matrix(source + shift % 5, (1 << 20) + shift, 1, LDR_ELEMENT_BITS8, LDR_ELEMENT_BITS8);
        compare_with_reference(copy, (size_t)shift, "a long run");
    }
}
END_TEST

START_TEST(the_callers_float_mode_changes_nothing) {
    enum { SIDE = 40 };
    static float source[SIDE * SIDE], factors[SIDE], expected[SIDE * SIDE], actual[SIDE * SIDE];
    for (int i = 0; i < SIDE * SIDE; i++)
        source[i] = (float)i * (i % 2 ? 1e-42F : 0.37F);
    for (int i = 0; i < SIDE; i++)
        factors[i] = (float)i * (i % 3 ? 1e-22F : 0.11F);
    ldr_copy copy = matrix(source, SIDE, SIDE, F32, (ldr_element)_i);
    copy.update = (ldr_update){1, factors, factors, SIDE, SIDE, NULL, NULL, 0.3F};
    copy.destination = expected;
    ldr_copy_reference(&copy);

    fesetround(FE_UPWARD);
#ifdef __x86_64__
    _mm_setcsr(_mm_getcsr() | 0x8040); /* subnormals in and out are zero */
#endif
    copy.destination = actual;
    ldr_copy_reference(&copy);
    ck_assert_mem_eq(actual, expected, sizeof actual);
    compare_with_reference(copy, 0, "in another mode");
    volatile float one = 1, tiny = 1e-30F;
    ck_assert(one + tiny > one);
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_test(tests, reference_gives_known_bits);
    tcase_add_test(tests, doubles_convert_as_the_processor_does);
    tcase_add_test(tests, update_follows_its_formula);
    tcase_add_loop_test(tests, every_16_bit_value, 0, 6);
    tcase_add_loop_test(tests, singles_around_every_tie, 0, 2);
    tcase_add_test(tests, random_copies_match_the_reference);
    tcase_add_test(tests, long_rows_match_the_reference);
    tcase_add_test(tests, long_runs_move_at_any_alignment);
    tcase_add_loop_test(tests, wide_transposes_match_the_reference, 0, 9);
    tcase_add_loop_test(tests, transposes_end_anywhere_in_a_strip, 0, 9);
    tcase_add_loop_test(tests, the_callers_float_mode_changes_nothing, F16, F32 + 1);
}
