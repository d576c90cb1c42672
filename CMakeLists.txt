# pip builds the Python package from this. Without pip it builds the libraries that need no Python:
#   cmake -S . -B build/c && cmake --build build/c --parallel 4 && cmake --install build/c
cmake_minimum_required(VERSION 3.18...3.31)

file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "[0-9]+(\\.[0-9]+)*" version "${version}")
project(kernelpick VERSION ${version} LANGUAGES CXX)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

if(SKBUILD)
  set(CMAKE_INSTALL_LIBDIR kernelpick/lib)
  set(CMAKE_INSTALL_INCLUDEDIR kernelpick/include)
endif()
include(GNUInstallDirs)
# Where a library goes that its host loads by its path.
if(SKBUILD)
  set(KP_PLUGIN_DIR kernelpick)
else()
  set(KP_PLUGIN_DIR ${CMAKE_INSTALL_LIBDIR})
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)  # It writes some of the sources.

include(cmake/core.cmake)
include(cmake/c.cmake)
if(SKBUILD)
  include(cmake/python.cmake)
endif()
include(cmake/onnxruntime.cmake)
