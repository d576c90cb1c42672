// The register tile over operands that stay where they are: for products too small or too skinny
// to repay packing. A may lie either way round; B is row-major.
#pragma once

#include "core/microkernel.h"

namespace kp::KP_ISA {

template <class T>
struct InPlace {
  const T* a;
  Index a_row, a_column;
  const T* b;
  Index b_row;
  T* c;
  Index c_row, depth, width;
  bool accumulate;
};

// Three runs of memory to draw into L2, each by its own step for each step of the depth.
struct Streams {
  const char* at[3];
  Index step[3];
};

// `rows` rows of one panel, at most NR wide, in tiles whose code is chosen once for their size.
template <class T>
class InPlacePanel {
 public:
  InPlacePanel(Index rows, Index width);

  Index tiles() const { return taller_ + shorter_; }
  KP_INLINE void run(const InPlace<T>& panel, Streams& streams) const {
    if (taller_) run_taller_(panel, 0, taller_, streams);
    run_shorter_(panel, first_shorter_, shorter_, streams);
  }

 private:
  using Tiles = void (*)(const InPlace<T>&, Index row, Index count, Streams&);
  Tiles run_taller_, run_shorter_;
  Index taller_, shorter_, first_shorter_;
};

extern template class InPlacePanel<float>;
extern template class InPlacePanel<double>;

}  // namespace kp::KP_ISA
