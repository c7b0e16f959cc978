# The native module uses Python's stable ABI, so any headers from 3.10 on serve every later Python.
# BUILD/python is a package that can be imported in place; a wheel's rules are in Wheel.cmake.
if(LOADER_SANITIZE)
  return() # an interpreter cannot load code that needs a sanitizer's runtime
endif()
find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module)
find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h)
if(NOT Python_FOUND OR NOT DLPACK_INCLUDE_DIR)
  set(needs "The Python package needs the headers of Python 3.10 or later and of DLPack")
  if(SKBUILD)
    message(FATAL_ERROR "${needs}. On Debian: apt-get install python3-dev libdlpack-dev")
  endif()
  message(STATUS "${needs}, and is left out")
  return()
endif()

set(package ${PROJECT_BINARY_DIR}/python/weightloader)
add_library(python_module MODULE native/call.c native/memory.c native/module.c native/slices.c)
target_include_directories(python_module SYSTEM PRIVATE ${Python_INCLUDE_DIRS} ${DLPACK_INCLUDE_DIR})
target_compile_definitions(python_module PRIVATE Py_LIMITED_API=0x030A0000)
target_link_libraries(python_module PRIVATE loader Threads::Threads)
target_link_options(python_module PRIVATE LINKER:-z,undefs) # the interpreter has Python's symbols
set_target_properties(python_module PROPERTIES PREFIX "" OUTPUT_NAME _native SUFFIX .abi3.so
                      LIBRARY_OUTPUT_DIRECTORY ${package})

file(MAKE_DIRECTORY ${package})
file(GLOB entries CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/weightloader
     weightloader/*.py* weightloader/py.typed weightloader/prove weightloader/torch weightloader/vllm)
foreach(entry ${entries})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/weightloader/${entry} ${package}/${entry} SYMBOLIC)
endforeach()
file(CREATE_LINK ${PROJECT_BINARY_DIR}/bin ${package}/bin SYMBOLIC)

# With this, vLLM finds the plugin there too. A wheel's entry points are in pyproject.toml.
set(metadata ${package}-${PROJECT_VERSION}.dist-info)
file(WRITE ${metadata}/METADATA
     "Metadata-Version: 2.1\nName: weightloader\nVersion: ${PROJECT_VERSION}\n")
file(WRITE ${metadata}/entry_points.txt
     "[vllm.general_plugins]\nweightloader = weightloader.vllm:register\n")
