/* The CRC-32 of zlib and zip files, at the speed that a load needs. */
#ifndef LDR_LOAD_CRC_H
#define LDR_LOAD_CRC_H

#include <stddef.h>
#include <stdint.h>

/* Continues `crc`, which is 0 before the first byte. */
uint32_t ldr_crc32(uint32_t crc, const void *bytes, size_t length);

#endif
