#include "host/base/text.h"
#include "host/checkpoint/formats.h"
#include "host/export/steps.h"
#include "host/formats/export_record.h"
#include "host/formats/gguf/container.h"
#include "host/json/info.h"

#include <stdlib.h>

static bool is_written(const ldr_writer *writer, const ldr_output *output) {
    return output->alias_of == LDR_NO_ALIAS &&
           !(writer->format->omits_tied_copies && output->tied_copy);
}

static ldr_status group_by_rank(ldr_writer *writer, ldr_error *error) {
    const ldr_outputs *outputs = writer->outputs;
    writer->slots = LDR_NEW(&writer->staging.arena, ldr_file_entry, outputs->count + 1);
    if (!writer->slots)
        return ldr_out_of_memory(error);
    bool single = outputs->rank >= 0;
    size_t next = 0;
    for (int i = 0; i < (single ? 1 : outputs->tp * outputs->pp); i++) {
        ldr_group group = {.slots = writer->slots + writer->slot_count,
                           .rank = single ? outputs->rank : i};
        for (; next < outputs->count && (single || outputs->items[next].rank == i); next++) {
            const ldr_output *output = &outputs->items[next];
            if (!is_written(writer, output))
                continue;
            uint32_t *crcs =
                LDR_NEW(&writer->staging.arena, uint32_t, ldr_checked_blocks(output->bytes) + 1);
            if (!crcs)
                return ldr_out_of_memory(error);
            group.slots[group.count++] =
                (ldr_file_entry){.output = output, .stored_name = output->name, .block_crcs = crcs};
        }
        writer->slot_count += group.count;
        if (!LDR_PUSH(&writer->groups, group))
            return ldr_out_of_memory(error);
    }
    return LDR_OK;
}

static ldr_status check_folder(ldr_writer *writer, ldr_error *error) {
    ldr_name_list earlier = {0};
    ldr_status status = ldr_find_earlier(writer, LDR_OWN_RANKS, &earlier, error);
    free(earlier.items);
    return status;
}

static ldr_status list_paths(const ldr_staging *staging, json_t **paths, ldr_error *error) {
    *paths = json_array();
    for (size_t i = 0; i < staging->files.count; i++)
        if (json_array_append_new(*paths, ldr_json_text(staging->files.items[i].path)) != 0)
            return ldr_out_of_memory(error);
    return LDR_OK;
}

static uint64_t set_digest_of(const ldr_writer *writer) {
    uint64_t digest = 0;
    for (size_t i = 0; i < writer->slot_count; i++) {
        const ldr_file_entry *slot = &writer->slots[i];
        digest += ldr_content_digest(slot->output->name, slot->output->rank, slot->checksum);
    }
    return digest;
}

static ldr_status run(ldr_writer *writer, const ldr_export_job *job, json_t **paths,
                      ldr_error *error) {
    LDR_TRY(group_by_rank(writer, error));
    LDR_TRY(writer->format->lay_out(writer, error));
    LDR_TRY(check_folder(writer, error));
    LDR_TRY(list_paths(&writer->staging, paths, error));
    LDR_TRY(ldr_staging_create(&writer->staging, error));
    LDR_TRY(ldr_stream_slots(writer, job, error));
    writer->set_digest = set_digest_of(writer);
    LDR_TRY(writer->format->finish(writer, error));
    for (size_t i = 0; i < writer->staging.files.count; i++) {
        LDR_TRY(ldr_staging_flush(&writer->staging, i, error));
        LDR_TRY(ldr_progress_add(job->progress, 0, error));
    }
    return ldr_publish(writer, error);
}

ldr_status ldr_export_write(const ldr_export_job *job, json_t **written, ldr_error *error) {
    *written = NULL;
    if (!job->out || !*job->out)
        return ldr_fail(error, LDR_ERROR_USAGE, "an export needs a folder: give --out DIR");
    if (job->settings->format != LDR_FORMAT_GGUF && ldr_ends_with(job->out, LDR_GGUF_ENDING))
        ldr_warn(&job->settings->warnings,
                 "%s will be a folder, and not a GGUF file. For one, give --format gguf", job->out);
    ldr_writer writer = {.format = ldr_writer_for(job->settings->format),
                         .outputs = job->outputs,
                         .settings = job->settings,
                         .out = job->out,
                         .fingerprint = job->fingerprint.text,
                         .source_folder = job->source_folder,
                         .sources = job->sources,
                         .source_count = job->source_count,
                         .staging.folder = job->out,
                         .pending = LDR_PENDING_FOLDER,
                         .kept = LDR_KEPT_FOLDER,
                         .replicas = 1};
    if (job->files)
        writer.side_file_sources = ldr_files_beside(job->files);
    writer.side_file_sources.progress = job->progress;
    /* A local tokenizer is copied wherever its link leads. */
    if (job->files && !ldr_is_url(job->source_folder))
        writer.side_file_sources.root_count = 0;
    json_t *paths = NULL;
    ldr_status status = run(&writer, job, &paths, error);
    if (status == LDR_OK)
        *written = json_incref(paths);
    json_decref(paths);
    json_decref(writer.side_file_names);
    ldr_files_close(&writer.side_file_sources);
    free(writer.header.items);
    free(writer.side_files.items);
    free(writer.groups.items);
    ldr_staging_close(&writer.staging);
    return status;
}
