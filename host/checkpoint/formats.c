#include "host/checkpoint/formats.h"

#include "host/base/text.h"
#include "host/formats/deepspeed/zero.h"
#include "host/formats/gguf/gguf.h"
#include "host/formats/paddle/paddle.h"
#include "host/formats/paddle/writer.h"
#include "host/formats/peft/adapter.h"
#include "host/formats/safetensors/reader.h"
#include "host/formats/safetensors/set.h"
#include "host/formats/safetensors/writer.h"
#include "host/formats/torch/torch.h"

const ldr_format ldr_formats[] = {
    /* First, since the length that it starts with can look like any other format's mark. */
    {.name = "safetensors",
     .recognises = ldr_is_safetensors,
     .add_file = ldr_export_add_file,
     .endings = {".safetensors"},
     .writer = &ldr_safetensors_writer},
    {.name = LDR_PADDLE_FORMAT,
     .recognises = ldr_is_paddle,
     .add_file = ldr_paddle_add_unmapped,
     .endings = {LDR_PADDLE_PARAMETERS},
     .open_set = ldr_paddle_open_set,
     .find_set = ldr_paddle_find_set,
     .ignores_config_file = true, /* its linear weights are transposed */
     .writer = &ldr_paddle_writer},
    {.name = LDR_TORCH_FORMAT,
     .recognises = ldr_is_torch,
     .add_file = ldr_torch_add,
     .endings = {".bin", ".pt", ".pth", ".ckpt"}},
    {.name = "gguf",
     .recognises = ldr_is_gguf,
     .add_file = ldr_gguf_add,
     .ignores_config_file = true,
     .writer = &ldr_gguf_writer},
    {.name = "peft", .find_set = ldr_refuse_adapter},
    {.name = "zero", .find_set = ldr_zero_add},
    {0},
};

const ldr_format *ldr_format_named(const char *name) {
    const ldr_format *format = ldr_formats;
    while (format->name && !(name && ldr_equal(format->name, name)))
        format++;
    return format;
}

const ldr_format_writer *ldr_writer_for(ldr_export_format option) {
    const ldr_format *format = ldr_formats;
    while (format->name && !(format->writer && format->writer->option == option))
        format++;
    return format->writer;
}
