# The kernels as a static library that knows nothing of Python.
find_package(OpenMP REQUIRED COMPONENTS CXX)

set(transforms ${CMAKE_CURRENT_BINARY_DIR}/winograd_transforms.h)
set(generator ${CMAKE_CURRENT_SOURCE_DIR}/../../winograd.py)
add_custom_command(OUTPUT ${transforms} DEPENDS ${generator}
                   COMMAND ${Python_EXECUTABLE} -I ${generator} ${transforms})
add_custom_target(winograd_transforms DEPENDS ${transforms})

# conv/NAME.cpp and matmul/NAME.cpp each define make_NAME. The catalog is built from those names.
file(GLOB sources CONFIGURE_DEPENDS core/*.cpp)
foreach(op conv matmul)
  file(GLOB algorithms CONFIGURE_DEPENDS ${op}/*.cpp)
  list(APPEND sources ${algorithms})
  list(TRANSFORM algorithms REPLACE ".*/(.*)\\.cpp" "X(\\1)")
  list(JOIN algorithms " " ${op}_algorithms)
endforeach()
file(CONFIGURE OUTPUT algorithms.h CONTENT "#define KP_CONVS(X) @conv_algorithms@
#define KP_MATMULS(X) @matmul_algorithms@
" @ONLY)

# Oldest first. Of a standard-library function that several sets instantiate, the linker keeps the
# first copy, which every later set's processor can run.
set(isas baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND isas avx2 avx512)
  set(avx2_flags -mavx2 -mfma)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512dq -mavx512bw -mavx512vl)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # GCC would park pointers in spare vector registers, and fetch them through the multipliers' ports.
    list(APPEND avx512_flags -mtune-ctrl=^inter_unit_moves_to_vec,^inter_unit_moves_from_vec)
  endif()
endif()

add_library(kernelpick_cpu INTERFACE)
add_library(kernelpick_runtime OBJECT runtime.cpp)
target_link_libraries(kernelpick_runtime PRIVATE OpenMP::OpenMP_CXX)
target_sources(kernelpick_cpu INTERFACE $<TARGET_OBJECTS:kernelpick_runtime>)
target_include_directories(kernelpick_cpu INTERFACE .)
target_link_libraries(kernelpick_cpu INTERFACE OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})

foreach(isa ${isas})
  add_library(kernelpick_${isa} OBJECT ${sources})
  add_dependencies(kernelpick_${isa} winograd_transforms)
  target_compile_definitions(kernelpick_${isa} PRIVATE KP_ISA=${isa})
  target_compile_options(kernelpick_${isa} PRIVATE ${${isa}_flags} -ffp-contract=fast -Wall -Wextra)
  target_precompile_headers(kernelpick_${isa} PRIVATE core/simd.h <atomic> <cmath> <stdexcept>)
  target_include_directories(kernelpick_${isa} PRIVATE . ${CMAKE_CURRENT_BINARY_DIR})
  target_sources(kernelpick_cpu INTERFACE $<TARGET_OBJECTS:kernelpick_${isa}>)
endforeach()
