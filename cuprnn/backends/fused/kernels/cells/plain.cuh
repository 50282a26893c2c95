// h = act(Wx + Rh + b)
struct Cell {
  template <class Context>
  static INLINE State forward(Context&, const Gates& input, const Gates& recurrent, const State&,
                              Record& record) {
    record.gates[0] = Act::value(input[0] + recurrent[0]);
    return {record.gates[0], 0};
  }

  template <class Context>
  static INLINE State backward(Context&, const Record& record, const State&, const State& dnew, Gates& dinput,
                               Gates& drecurrent) {
    drecurrent[0] = dinput[0] = dnew.h * Act::slope(record.gates[0]);
    return {0, 0};
  }
};
