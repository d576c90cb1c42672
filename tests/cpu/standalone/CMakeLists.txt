# The core as a program with no Python and no OpenMP, for builds that this Python cannot load.
cmake_minimum_required(VERSION 3.18...3.31)
project(standalone LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)

find_package(Threads REQUIRED)
set(KP_SELECTOR OFF)
include(../../../cmake/core.cmake)
add_executable(standalone main.cpp)
target_link_libraries(standalone PRIVATE kernelpick_core Threads::Threads)
