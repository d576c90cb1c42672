# kernelpick_core: the problems, the CPU kernels and the selector, with no Python and no OpenMP.
# It needs Python_EXECUTABLE to build, for Winograd's transforms.
get_filename_component(root ${CMAKE_CURRENT_LIST_DIR} DIRECTORY)
set(cpu ${root}/kernels/cpu/native)
set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)

# Oldest first. Of an inline function that several sets instantiate, the linker keeps the first
# copy, which every later set's processor can run.
set(isas baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND isas avx2 avx512)
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512dq -mavx512bw -mavx512vl)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # GCC would park pointers in spare vector registers, and fetch them through the multipliers' ports.
    list(APPEND avx512_flags -mtune-ctrl=^inter_unit_moves_to_vec,^inter_unit_moves_from_vec)
  endif()
endif()
set(KP_INSTRUCTION_SETS "${isas}" CACHE STRING "The instruction sets to build, oldest first")

# Writes a header that defines MACRO(X) as X(name) for each name.
function(write_list header macro names)
  list(TRANSFORM names REPLACE "(.+)" "X(\\1)")
  list(JOIN names " " names)
  file(CONFIGURE OUTPUT ${generated}/${header} CONTENT "#define @macro@(X) @names@\n" @ONLY)
endfunction()

file(GLOB operations CONFIGURE_DEPENDS ${root}/kernels/operations/*/problem.cpp)
list(TRANSFORM operations REPLACE ".*/(.*)/problem\\.cpp" "\\1" OUTPUT_VARIABLE operation_names)
set(kernel_files)
foreach(operation ${operation_names})
  file(GLOB found CONFIGURE_DEPENDS ${cpu}/${operation}/*.cpp)
  list(APPEND kernel_files ${found})
endforeach()
list(TRANSFORM kernel_files REPLACE ".*/(.*)\\.cpp" "\\1" OUTPUT_VARIABLE kernel_names)
write_list(operation_list.h KP_OPERATIONS "${operation_names}")
write_list(kernel_list.h KP_KERNEL_FILES "${kernel_names}")
write_list(instruction_set_list.h KP_INSTRUCTION_SETS "${KP_INSTRUCTION_SETS}")

add_custom_command(OUTPUT ${generated}/winograd_transforms.h DEPENDS ${root}/kernels/winograd.py
                   COMMAND ${Python_EXECUTABLE} -I ${root}/kernels/winograd.py ${generated}/winograd_transforms.h)
add_custom_target(winograd_transforms DEPENDS ${generated}/winograd_transforms.h)

add_library(kernelpick_core INTERFACE)
target_include_directories(kernelpick_core INTERFACE ${root})

function(add_core_objects name)
  add_library(${name} OBJECT ${ARGN})
  target_include_directories(${name} PRIVATE ${root} ${generated})
  target_compile_options(${name} PRIVATE -fno-math-errno -Wall -Wextra)
  target_sources(kernelpick_core INTERFACE $<TARGET_OBJECTS:${name}>)
endfunction()

option(KP_SELECTOR "Build the selector beside the kernels" ON)
if(KP_SELECTOR)
  file(GLOB selector CONFIGURE_DEPENDS ${root}/selector/native/*.cpp)
  include(${CMAKE_CURRENT_LIST_DIR}/shipped.cmake)
endif()
file(GLOB portable CONFIGURE_DEPENDS ${root}/kernels/native/*.cpp ${cpu}/*.cpp
     ${cpu}/graph/*.cpp)
list(REMOVE_ITEM portable ${cpu}/openmp_pool.cpp)
add_core_objects(kernelpick_portable ${portable} ${operations} ${selector})

file(GLOB building_blocks CONFIGURE_DEPENDS ${cpu}/core/*.cpp ${cpu}/graph/passes/*.cpp)
foreach(isa ${KP_INSTRUCTION_SETS})
  add_core_objects(kernelpick_${isa} ${building_blocks} ${kernel_files})
  add_dependencies(kernelpick_${isa} winograd_transforms)
  target_compile_definitions(kernelpick_${isa} PRIVATE KP_ISA=${isa})
  target_compile_options(kernelpick_${isa} PRIVATE ${${isa}_flags} -ffp-contract=fast)
  target_precompile_headers(kernelpick_${isa} PRIVATE ${cpu}/core/simd.h <atomic> <functional>)
  target_include_directories(kernelpick_${isa} PRIVATE ${cpu})
endforeach()
