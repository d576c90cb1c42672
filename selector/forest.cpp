#include <nanobind/nanobind.h>
NB_MODULE(_forest, module) {}
