#include "host/plugin/elf_check.h"

#include "host/base/checked.h"
#include "host/base/text.h"

#include <elf.h>
#include <inttypes.h>
#include <loader/family.h>

#define SYMBOL_STEM "ldr_plugin_v"

static ldr_status require_range(const ldr_source *file, uint64_t offset, uint64_t bytes,
                                ldr_error *error) {
    if (offset <= file->size && bytes <= file->size - offset)
        return LDR_OK;
    return ldr_fail(error, LDR_ERROR_USAGE,
                    "it is truncated: it has %" PRIu64 " bytes and needs %" PRIu64
                    " more at byte %" PRIu64 ". Build or copy it again",
                    file->size, bytes, offset);
}

/* Reads a range, followed by a NUL. */
static ldr_status read_range(const ldr_source *file, uint64_t offset, uint64_t bytes,
                             ldr_arena *arena, void **range, ldr_error *error) {
    LDR_TRY(require_range(file, offset, bytes, error));
    *range = ldr_arena_alloc(arena, bytes + 1, 1);
    return *range ? ldr_source_read(file, offset, *range, bytes, error) : ldr_out_of_memory(error);
}

static ldr_status check_segments(const ldr_source *file, const Elf64_Ehdr *header, ldr_arena *arena,
                                 ldr_error *error) {
    void *table;
    LDR_TRY(read_range(file, header->e_phoff, header->e_phnum * sizeof(Elf64_Phdr), arena, &table,
                       error));
    const Elf64_Phdr *segments = table;
    for (int i = 0; i < header->e_phnum; i++)
        LDR_TRY(require_range(file, segments[i].p_offset, segments[i].p_filesz, error));
    return LDR_OK;
}

static ldr_status check_symbols(const ldr_source *file, const Elf64_Shdr *symbol_section,
                                const Elf64_Shdr *name_section, ldr_arena *arena,
                                ldr_error *error) {
    void *table, *names;
    LDR_TRY(
        read_range(file, symbol_section->sh_offset, symbol_section->sh_size, arena, &table, error));
    LDR_TRY(read_range(file, name_section->sh_offset, name_section->sh_size, arena, &names, error));
    const Elf64_Sym *symbols = table;
    const char *other_version = NULL;
    for (size_t i = 0; i < symbol_section->sh_size / sizeof *symbols; i++) {
        if (symbols[i].st_shndx == SHN_UNDEF || symbols[i].st_name >= name_section->sh_size)
            continue;
        const char *name = (const char *)names + symbols[i].st_name;
        if (ldr_equal(name, LDR_SYMBOL_V1) || ldr_equal(name, LDR_SYMBOL_V2))
            return LDR_OK;
        if (ldr_starts_with(name, SYMBOL_STEM))
            other_version = name + strlen(SYMBOL_STEM);
    }
    if (!other_version)
        return ldr_fail(error, LDR_ERROR_USAGE, LDR_NOT_A_PLUGIN);
    return ldr_fail(error, LDR_ERROR_USAGE,
                    "it was built for major version %s of the plugin interface, and this loader "
                    "reads up to version %d. Rebuild it against this loader's family.h",
                    other_version, LDR_FAMILY_MAJOR);
}

/* A library stripped of its section table passes, and dlsym decides. */
static ldr_status check_sections(const ldr_source *file, const Elf64_Ehdr *header, ldr_arena *arena,
                                 ldr_error *error) {
    void *table;
    LDR_TRY(read_range(file, header->e_shoff, header->e_shnum * sizeof(Elf64_Shdr), arena, &table,
                       error));
    const Elf64_Shdr *sections = table;
    for (int i = 0; i < header->e_shnum; i++)
        if (sections[i].sh_type == SHT_DYNSYM && sections[i].sh_link < header->e_shnum)
            return check_symbols(file, &sections[i], &sections[sections[i].sh_link], arena, error);
    return LDR_OK;
}

static ldr_status check_library(const ldr_source *file, ldr_arena *arena, ldr_error *error) {
    Elf64_Ehdr header = {0};
    LDR_TRY(ldr_source_read(file, 0, &header, LDR_MIN(file->size, sizeof header), error));
    if (file->size == 0)
        return ldr_fail(error, LDR_ERROR_USAGE, "it is empty");
    if (memcmp(header.e_ident, ELFMAG, SELFMAG) != 0)
        return ldr_fail(error, LDR_ERROR_USAGE, "it is not a shared library");
    LDR_TRY(require_range(file, 0, sizeof header, error));
    if (header.e_ident[EI_CLASS] != ELFCLASS64 || header.e_type != ET_DYN ||
        header.e_phentsize != sizeof(Elf64_Phdr))
        return ldr_fail(error, LDR_ERROR_USAGE,
                        "it is not a 64-bit shared library. Build it with -shared");
    LDR_TRY(check_segments(file, &header, arena, error));
    return check_sections(file, &header, arena, error);
}

/* One read in place of five, which counts where the installation is on network storage. */
static ldr_status hold_if_small(ldr_files *files, ldr_source **file, ldr_error *error) {
    if ((*file)->size > LDR_MIB)
        return LDR_OK;
    void *bytes;
    LDR_TRY(read_range(*file, 0, (*file)->size, &files->arena, &bytes, error));
    return ldr_files_add_memory(files, (*file)->path, bytes, (*file)->size, file, error);
}

ldr_status ldr_check_plugin_file(const char *path, ldr_file_identity *identity, ldr_error *error) {
    ldr_files files = {0};
    ldr_source *file;
    ldr_status status = ldr_files_open(&files, path, &file, error);
    if (status == LDR_OK) {
        *identity = file->identity;
        status = hold_if_small(&files, &file, error);
    }
    if (status == LDR_OK)
        status = check_library(file, &files.arena, error);
    ldr_files_close(&files);
    if (status != LDR_OK && status != LDR_ERROR_MEMORY)
        status = LDR_ERROR_USAGE;
    if (status != LDR_OK && error)
        error->status = status;
    return status;
}
