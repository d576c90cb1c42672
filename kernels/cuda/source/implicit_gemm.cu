// Convolution as the tiled product, with windows for one of its operands.
#include <gemm.cu>
#include <image.cuh>
