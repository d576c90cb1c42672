// Copies blocks of matrices into the row-major form that the micro-kernel reads.
#pragma once

#include "core/partition.h"

namespace kp::KP_ISA {

// A matrix, or the signed sum of up to four with the same layout. The first has sign +1.
template <class T>
struct Operand {
  const T* data;
  Index step;
  bool transposed = false;

  struct Term {
    Index offset;  // From `data`.
    T sign;
  };
  int others = 0;
  Term other[3] = {};

  Index offset_of(Index row, Index column) const {
    return transposed ? column * step + row : row * step + column;
  }
  Operand at(Index row, Index column) const {
    Operand moved = *this;
    moved.data += offset_of(row, column);
    return moved;
  }
};

// Writes the leading rows x columns of `from`, with rows `pitch` apart. With `pad`, each row is
// filled up to a whole vector with zeros.
template <class T>
void pack(T* to, Index pitch, const Operand<T>& from, Index rows, Index columns, bool pad);

}  // namespace kp::KP_ISA
