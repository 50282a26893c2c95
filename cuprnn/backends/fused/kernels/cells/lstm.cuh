// The LSTM, with its optional peepholes, clip and norm on c.
struct Cell {
  enum { I, F, G, O };
  enum { PEEP_I = vectors::PEEPHOLES, PEEP_F, PEEP_O };

  template <class Context>
  static INLINE State forward(Context& context, const Gates& input, const Gates& recurrent, const State& old,
                              Record& record) {
    const auto gate = [&](int index, int peephole, const Units& c) {
      const Units a = input[index] + recurrent[index];
      return Gate::value(PEEPHOLE ? a + context.vector(peephole) * c : a);
    };
    const Units i = gate(I, PEEP_I, old.c), f = gate(F, PEEP_F, old.c),
                g = Act::value(input[G] + recurrent[G]);
    const Units c = context.clipped(f * old.c + i * g);
    const Units o = gate(O, PEEP_O, c);
    record.gates = {i, f, g, o};
    if constexpr (LAYER_NORM) record.c_moments = context.moments(c);
    return {o * Act::value(shown(context, record, c)), c};
  }

  template <class Context>
  static INLINE State backward(Context& context, const Record& record, const State& old, const State& dnew,
                               Gates& dinput, Gates& drecurrent) {
    const Units i = record.gates[I], f = record.gates[F], g = record.gates[G], o = record.gates[O];
    const Units unclipped = f * old.c + i * g, c = context.clipped(unclipped);
    const Units squashed = Act::value(shown(context, record, c));
    const Units d_o = dnew.h * (squashed * Gate::slope(o));
    Units dc = dnew.h * (o * Act::slope(squashed));
    if constexpr (LAYER_NORM) {
      context.add_gradient(vectors::C_BIAS, dc);
      dc = context.norm_backward(vectors::C_GAIN, record.c_moments, c, dc);
    }
    dc += dnew.c;
    if constexpr (PEEPHOLE) dc += d_o * context.vector(PEEP_O);
    if constexpr (CELL_CLIP) dc = for_units([&](int u) { return c[u] == unclipped[u] ? dc[u] : 0; });
    const Units di = dc * (g * Gate::slope(i)), df = dc * (old.c * Gate::slope(f));
    drecurrent = dinput = {di, df, dc * (i * Act::slope(g)), d_o};
    if constexpr (!PEEPHOLE) return {0, dc * f};
    context.add_gradient(PEEP_I, di * old.c);
    context.add_gradient(PEEP_F, df * old.c);
    context.add_gradient(PEEP_O, d_o * c);
    return {0, dc * f + di * context.vector(PEEP_I) + df * context.vector(PEEP_F)};
  }

  // c as the output sees it.
  template <class Context> static INLINE Units shown(Context& context, const Record& record, const Units& c) {
    if constexpr (!LAYER_NORM) return c;
    return record.c_moments.normalise(c) * context.vector(vectors::C_GAIN) + context.vector(vectors::C_BIAS);
  }
};
