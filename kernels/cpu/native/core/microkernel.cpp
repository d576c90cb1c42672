#include "core/microkernel.h"

namespace kp::KP_ISA {

KP_MULTIPLY(float, StridedRows);
KP_MULTIPLY(float, IndirectRows);
KP_MULTIPLY(double, StridedRows);
KP_MULTIPLY(double, IndirectRows);

}  // namespace kp::KP_ISA
