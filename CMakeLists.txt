cmake_minimum_required(VERSION 3.18...3.31)
project(kernelpick LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

add_subdirectory(kernels/cpu/native)

nanobind_add_module(_native NB_STATIC NOMINSIZE kernels/cpu/native/module.cpp)
target_link_libraries(_native PRIVATE kernelpick_cpu)
install(TARGETS _native LIBRARY DESTINATION kernelpick/kernels/cpu)

nanobind_add_module(_forest NB_STATIC NOMINSIZE selector/native/module.cpp)
install(TARGETS _forest LIBRARY DESTINATION kernelpick/selector)
