cmake_minimum_required(VERSION 3.18...3.31)
project(kernelpick LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

include(cmake/core.cmake)

file(GLOB bindings CONFIGURE_DEPENDS src/bindings/*.cpp)
nanobind_add_module(_native NB_STATIC NOMINSIZE ${bindings} kernels/cpu/native/openmp_pool.cpp)
target_link_libraries(_native PRIVATE kernelpick_core OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
install(TARGETS _native LIBRARY DESTINATION kernelpick)
