# One instruction set's kernels as a program, for builds that this Python cannot load.
cmake_minimum_required(VERSION 3.18...3.31)
project(standalone LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)

add_subdirectory(../../../kernels/cpu/native native EXCLUDE_FROM_ALL)
add_executable(standalone main.cpp $<TARGET_OBJECTS:kernelpick_${ISA}> $<TARGET_OBJECTS:kernelpick_runtime>)
target_compile_definitions(standalone PRIVATE KP_ISA=${ISA})
target_include_directories(standalone PRIVATE ../../../kernels/cpu/native)

# The runtime's list of catalogs names the other sets. Nothing calls it here, so it is dropped.
target_compile_options(kernelpick_runtime PRIVATE -ffunction-sections)
target_link_options(standalone PRIVATE -fopenmp -Wl,--gc-sections)
target_link_libraries(standalone PRIVATE ${CMAKE_DL_LIBS})
