#include "host/formats/limits.h"
#include "tests/support/checkpoints.h"
#include "tests/support/pickles.h"

#include <string.h>
#include <unistd.h>
#include <zlib.h>

static torch_writer writer;
static byte_buffer *const out = &writer.object;

static ldr_status save_and_open(int flags) {
    save_torch(&writer, "file", flags);
    return open_checkpoint("file");
}

static void pickle_two_tensors(void) {
    PUT(out, "}(U\1a");
    pickle_matrix(&writer, 3, 5, NULL);
    PUT(out, "U\1b");
    pickle_matrix(&writer, 7, 0, NULL);
    PUT(out, "u");
}

static const int containers[] = {0, TORCH_ZIP64, TORCH_NO_CRC, TORCH_DEFLATED, TORCH_LEGACY};

START_TEST(reads_each_container) {
    pickle_two_tensors();
    assert_ok(save_and_open(containers[_i]));
    ck_assert_str_eq(opened.format, "pytorch");
    ck_assert_str_eq(opened.weights_prefix, "");
    assert_counts_up("a", 0, 15);
    assert_counts_up("b", 1000, 7);
    ck_assert_uint_eq(opened.digests.count, containers[_i] & ~TORCH_ZIP64 ? 0 : 4);
    const unsigned char *bytes = (const unsigned char *)read_file("file", NULL);
    for (size_t i = 0; i < opened.digests.count; i++) {
        const ldr_digest *range = &opened.digests.items[i];
        ck_assert_uint_eq(crc32_z(0, bytes + range->offset, range->length), range->expected);
    }
}
END_TEST

START_TEST(names_a_cut_at_any_byte) {
    size_t size;
    pickle_two_tensors();
    save_torch(&writer, "file", containers[_i]);
    read_file("file", &size);
    while (--size > 0) {
        ck_assert_int_eq(truncate("file", (off_t)size), 0);
        assert_fails(open_checkpoint("file"), LDR_ERROR_MODEL, "truncated");
    }
}
END_TEST

START_TEST(follows_random_views) {
    enum { VIEWS = 300, ELEMENTS = 900 };
    static test_view views[VIEWS];
    uint64_t seed = 4;
    add_storage(&writer, ELEMENTS, NULL);
    PUT(out, "(");
    for (test_view *view = views; view < views + VIEWS; view++) {
        view->offset = (int)random_between(&seed, 0, 9);
        view->ndim = (int)random_between(&seed, 0, 5);
        for (int64_t axis = view->ndim, even = 1; axis-- > 0; even *= view->shape[axis]) {
            view->shape[axis] = random_between(&seed, 1, 3);
            view->strides[axis] = random_next(&seed) % 2 ? even : random_between(&seed, 0, 40);
        }
        pickle_view(&writer, *view);
    }
    PUT(out, "l");
    assert_ok(save_and_open(0));
    for (int i = 0; i < VIEWS; i++) {
        const float *values = stored_values(stored_named(text_of("%d", i)));
        int64_t count = 1;
        for (int axis = 0; axis < views[i].ndim; axis++)
            count *= views[i].shape[axis];
        for (int64_t n = 0; n < count; n++) {
            int64_t expected = views[i].offset, rest = n;
            for (int axis = views[i].ndim; axis-- > 0; rest /= views[i].shape[axis])
                expected += rest % views[i].shape[axis] * views[i].strides[axis];
            ck_assert_int_eq((int64_t)values[n], expected);
        }
    }
}
END_TEST

START_TEST(refuses_impossible_views) {
    static const struct {
        test_view view;
        const char *words;
    } cases[] = {
        {{0, 1, 1, {12}, {1}}, "outside its storage"},
        {{0, 0, 2, {3, 4}, {5, 1}}, "outside its storage"},
        {{0, 11, 1, {2}, {-1}}, "strides [-1]"},
        {{0, 0, 1, {3}, {INT64_MAX}}, "strides"},
        {{0, -1, 1, {1}, {1}}, "an offset"},
        {{0, 0, 2, {INT64_MAX, 2}, {0, 0}}, "shape"},
        {{0, 0, 2, {1 << 20, 1 << 20}, {0, 0}}, "expand past the limit"},
        {{0, 0, 5, {1 << 23, 2, 2, 2, 1}, {0, 1, 0, 1, 1}}, "limit of 4000000 pieces"},
    };
    for (size_t i = 0; i < LDR_COUNT(cases); i++) {
        add_storage(&writer, 12, NULL);
        pickle_view(&writer, cases[i].view);
        assert_fails(save_and_open(0), LDR_ERROR_MODEL, cases[i].words);
    }
}
END_TEST

START_TEST(names_nested_state) {
    PUT(out, "}q\0(U\5epochK\3U\4selfh\0U\4argscargparse\nNamespace\n)\x81U\5state}K\7(N");
    pickle_matrix(&writer, 2, 0, NULL);
    PUT(out, "lsU\6sparsectorch._utils\n_rebuild_sparse_tensor\n)R"
             "U\12state_dict}U\5model}U\1wctorch._utils\n_rebuild_parameter\n");
    pickle_matrix(&writer, 2, 2, NULL);
    PUT(out, "\x89}\x87Rssu");
    assert_ok(save_and_open(0));
    ck_assert_uint_eq(opened.tensors.count, 2);
    ck_assert_str_eq(opened.weights_prefix, "state_dict.model.");
    assert_counts_up("state.7.1", 0, 2);
    assert_counts_up("state_dict.model.w", 1000, 4);
    ck_assert(stored_named("state_dict.model.w")->frozen && !stored_named("state.7.1")->frozen);
    assert_contains(last_warning, "sparse is a sparse tensor");

    pickle_matrix(&writer, 2, 0, NULL);
    assert_ok(save_and_open(0));
    assert_counts_up("tensor", 0, 2);
}
END_TEST

START_TEST(says_what_cannot_be_loaded) {
    pickle_two_tensors();
    assert_fails(save_and_open(TORCH_SCRIPT), LDR_ERROR_MODEL, "TorchScript");
    pickle_two_tensors();
    assert_fails(save_and_open(TORCH_BIG_ENDIAN), LDR_ERROR_MODEL, "byte order \"big\"");
    pickle_two_tensors();
    writer.storages.count--;
    assert_fails(save_and_open(0), LDR_ERROR_MODEL, "data of b (storage 1) is missing");
    pickle_two_tensors();
    writer.storages.items[1].elements--;
    assert_fails(save_and_open(0), LDR_ERROR_MODEL, "data of b is truncated");
    pickle_two_tensors();
    writer.storages.items[1].elements++;
    assert_fails(save_and_open(TORCH_LEGACY), LDR_ERROR_MODEL, "disagree about storage 1");
    PUT(out, "cmine\nNet\n)\x81");
    pickle_two_tensors();
    PUT(out, "b");
    assert_fails(save_and_open(0), LDR_ERROR_MODEL, "such as mine.Net");
    PUT(out, "}U\1wctorch._utils\n_rebuild_qtensor\n)Rs");
    assert_fails(save_and_open(0), LDR_ERROR_MODEL, "w is a quantised tensor");
    PUT(out, "}(U\3x.a");
    pickle_matrix(&writer, 1, 0, NULL);
    PUT(out, "U\1x");
    pickle_two_tensors();
    PUT(out, "u");
    assert_fails(save_and_open(0), LDR_ERROR_MODEL, "two tensors are named x.a");
    write_bytes("file", "\x80\2}.", 4);
    assert_fails(open_checkpoint("file"), LDR_ERROR_MODEL, "not one of torch.save");
}
END_TEST

/* Equal archives are the hard case: the last one's offsets all lead to the first one's records. */
START_TEST(refuses_archives_end_to_end) {
    pickle_two_tensors();
    assert_ok(save_and_open(_i ? TORCH_ZIP64 : 0));
    ck_assert_int_eq(run_command("cat file file >two").status, 0);
    assert_fails(open_checkpoint("two"), LDR_ERROR_MODEL, "several zip archives");
}
END_TEST

START_TEST(names_a_distributed_tensor) {
    PUT(out,
        "}U\1wctorch._tensor\n_rebuild_from_type_v2\n(ctorch._utils\n_rebuild_wrapper_subclass\n"
        "ctorch.distributed.tensor\nDTensor\n)}tRs");
    assert_fails(save_and_open(0), LDR_ERROR_MODEL, "as FSDP saves it");
}
END_TEST

START_TEST(notices_a_changed_pickle) {
    size_t size;
    pickle_two_tensors();
    save_torch(&writer, "file", 0);
    char *bytes = read_file("file", &size), *strides = memmem(bytes, size, "(K\5K\1t", 6);
    ck_assert_ptr_nonnull(strides);
    strides[2] = 4;
    write_bytes("file", bytes, size);
    assert_fails(open_checkpoint("file"), LDR_ERROR_MODEL, "CRC checksum of root/data.pkl");
}
END_TEST

static void double_the_top(int times) {
    while (times-- > 0)
        PUT(out, "2\x86");
}

START_TEST(bounds_shared_references_and_nesting) {
    PUT(out, "(N");
    double_the_top(90);
    pickle_matrix(&writer, 2, 0, NULL);
    PUT(out, "t");
    assert_ok(save_and_open(0));
    ck_assert_uint_eq(opened.tensors.count, 1);

    pickle_matrix(&writer, 2, 0, NULL);
    double_the_top(90);
    assert_fails(save_and_open(0), LDR_ERROR_MODEL, "too many tensors");

    pickle_matrix(&writer, 2, 0, NULL);
    for (int i = 0; i < 100000; i++)
        PUT(out, "\x85");
    assert_fails(save_and_open(0), LDR_ERROR_MODEL, "nested too deeply");

    PUT(out, "}");
    pickle_text(out, text_of("%0*d", LDR_MAX_STORED_NAME_BYTES + 1, 0));
    pickle_matrix(&writer, 2, 0, NULL);
    PUT(out, "s");
    assert_fails(save_and_open(0), LDR_ERROR_MODEL, "limit of 4096 bytes");
}
END_TEST

START_TEST(bounds_inflation) {
    size_t size;
    pickle_two_tensors();
    save_torch(&writer, "file", TORCH_DEFLATED);
    char *bytes = read_file("file", &size), *entry = memmem(bytes, size, "PK\1\2", 4);
    ck_assert_ptr_nonnull(entry);
    entry[24]--; /* the low byte of the first member's size, and then its high byte */
    write_bytes("file", bytes, size);
    assert_fails(open_checkpoint("file"), LDR_ERROR_MODEL, "does not inflate to its size");
    entry[27] = 0x7F;
    write_bytes("file", bytes, size);
    assert_fails(open_checkpoint("file"), LDR_ERROR_MODEL, "zip -0");
}
END_TEST

void add_tests(TCase *tests) {
    tcase_add_loop_test(tests, reads_each_container, 0, LDR_COUNT(containers));
    tcase_add_loop_test(tests, names_a_cut_at_any_byte, 0, LDR_COUNT(containers));
    tcase_add_test(tests, follows_random_views);
    tcase_add_test(tests, refuses_impossible_views);
    tcase_add_test(tests, names_nested_state);
    tcase_add_test(tests, says_what_cannot_be_loaded);
    tcase_add_loop_test(tests, refuses_archives_end_to_end, 0, 2);
    tcase_add_test(tests, names_a_distributed_tensor);
    tcase_add_test(tests, notices_a_changed_pickle);
    tcase_add_test(tests, bounds_shared_references_and_nesting);
    tcase_add_test(tests, bounds_inflation);
}
