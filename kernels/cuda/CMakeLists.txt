# Defines loader_cuda, the compiled kernel with cuda.h on its include path, if it can be built.
# Nothing of the toolkit is linked: the driver is loaded at run time.
set(LOADER_CUDA AUTO CACHE STRING "GPU support: AUTO, ON (fail without a CUDA Toolkit) or OFF")
set(LOADER_CUDA_ARCHITECTURES "70;75;80;90;100;120" CACHE STRING
    "GPUs to compile for, oldest first; those that nvcc does not know are left out")

macro(stay_cpu_only why)
  if(LOADER_CUDA AND NOT LOADER_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "LOADER_CUDA is ${LOADER_CUDA}, but ${why}")
  endif()
  message(STATUS "CUDA: this build is CPU-only, because ${why}")
  return()
endmacro()

if(NOT LOADER_CUDA)
  stay_cpu_only("LOADER_CUDA is OFF")
endif()
find_program(LOADER_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda /opt/cuda
             PATH_SUFFIXES bin)
if(NOT LOADER_NVCC)
  stay_cpu_only("nvcc was not found")
endif()
get_filename_component(toolkit ${LOADER_NVCC} REALPATH)
get_filename_component(toolkit ${toolkit}/../.. ABSOLUTE)
file(GLOB targets ${toolkit}/targets/*)
find_path(LOADER_CUDA_INCLUDE cuda.h HINTS ${toolkit} ${targets} PATHS /usr/local/cuda
          PATH_SUFFIXES include)
if(NOT EXISTS ${LOADER_CUDA_INCLUDE}/cuda.h)
  stay_cpu_only("cuda.h was not found")
endif()
file(STRINGS ${LOADER_CUDA_INCLUDE}/cuda.h version REGEX "^#define CUDA_VERSION ")
string(REGEX MATCH "[0-9]+" version "${version}")
if(version LESS 11040)
  stay_cpu_only("the CUDA Toolkit is older than 11.4")
endif()

execute_process(COMMAND ${LOADER_NVCC} --list-gpu-code OUTPUT_VARIABLE known ERROR_QUIET)
set(codes)
foreach(architecture ${LOADER_CUDA_ARCHITECTURES})
  if(known MATCHES "sm_${architecture}\n")
    list(APPEND codes sm_${architecture})
  endif()
endforeach()
if(NOT codes)
  stay_cpu_only("${LOADER_NVCC} knows none of the architectures ${LOADER_CUDA_ARCHITECTURES}")
endif()
# One PTX, for the oldest GPU, is assembled for each of them. It is also embedded as text, for
# later GPUs and for drivers that are older than the toolkit.
list(GET codes 0 oldest)
string(REPLACE sm_ compute_ ptx ${oldest})
string(REPLACE sm_ "" oldest ${oldest})
list(JOIN codes , codes)

# nvcc refuses host compilers that are newer than itself.
if(NOT LOADER_NVCC_CHECKED STREQUAL LOADER_NVCC)
  file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/probe.cu "__global__ void probe() {}\n")
  execute_process(COMMAND ${LOADER_NVCC} --ptx -arch=${ptx} probe.cu
                  WORKING_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}
                  RESULT_VARIABLE failed ERROR_VARIABLE complaint OUTPUT_QUIET)
  if(failed)
    message(STATUS "${complaint}")
    stay_cpu_only("${LOADER_NVCC} cannot compile an empty kernel")
  endif()
  set(LOADER_NVCC_CHECKED ${LOADER_NVCC} CACHE INTERNAL "")
endif()
message(STATUS "CUDA: ${LOADER_NVCC}, for ${codes} and PTX")

set(flags -arch=${ptx} --fmad=false --ftz=false --prec-div=true
          $<$<BOOL:${LOADER_WERROR}>:--Werror=all-warnings>)
set(here ${CMAKE_CURRENT_SOURCE_DIR})
add_custom_command(
  OUTPUT image.c ptx.c
  BYPRODUCTS compiled.ptx copy.ptx copy.fatbin
  COMMAND ${LOADER_NVCC} --ptx -std=c++14 ${flags} -I${PROJECT_SOURCE_DIR} ${here}/copy.cu
          -o compiled.ptx
  COMMAND ${CMAKE_COMMAND} -DINPUT=compiled.ptx -DOUTPUT=copy.ptx -P ${here}/lower_ptx.cmake
  COMMAND ${LOADER_NVCC} --fatbin ${flags} -code=${codes} copy.ptx -o copy.fatbin
  COMMAND ${CMAKE_COMMAND} -DINPUT=copy.fatbin -DNAME=ldr_cuda_image -DOUTPUT=image.c
          -P ${here}/embed.cmake
  COMMAND ${CMAKE_COMMAND} -DINPUT=copy.ptx -DNAME=ldr_cuda_ptx -DOUTPUT=ptx.c
          -P ${here}/embed.cmake
  DEPENDS copy.cu batch.h memory.cuh ../codecs.h ../convert.h ../copy.h ../packing.h embed.cmake
          lower_ptx.cmake
  COMMENT "Compiling the CUDA kernel"
  COMMAND_EXPAND_LISTS VERBATIM)
add_library(loader_cuda STATIC image.c ptx.c)
target_include_directories(loader_cuda SYSTEM PUBLIC ${LOADER_CUDA_INCLUDE})
target_compile_definitions(loader_cuda PUBLIC LDR_CUDA_OLDEST_GPU=${oldest})
