"""Run a whole pretrained model without its framework: English spelling to pronunciation.

The model is the encoder and decoder GRU of the g2p-en package, whose wheel holds it as
g2p_en/checkpoint20.npz. cuprnn runs the GRUs, and NumPy the embeddings and the head.

    python examples/whole_model.py checkpoint20.npz recurrent network
"""

import argparse
import string

import numpy as np

import cuprnn

# The model's two alphabets, in the order of its embeddings. A digit marks a vowel's stress.
LETTERS = ["<pad>", "<unk>", "</s>", *string.ascii_lowercase]
VOWELS = "AA AE AH AO AW AY EH ER EY IH IY OW OY UH UW"
UNSTRESSED = "B CH D DH F G HH JH K L M N NG P R S SH T TH UW V W Y Z ZH"
SOUNDS = [vowel + stress for vowel in VOWELS.split() for stress in "012"] + UNSTRESSED.split()
PHONEMES = ["<pad>", "<unk>", "<s>", "</s>", *sorted(SOUNDS)]
MAX_PHONEMES = 30


def pronounce(path: str, words: list[str]) -> list[list[str]]:
    encoder, decoder = cuprnn.load(path, "enc"), cuprnn.load(path, "dec")
    rest = cuprnn.convert.tensors(path)

    spellings = [[letter if letter in LETTERS else "<unk>" for letter in word.lower()] for word in words]
    embedded = [rest["enc_emb"][[LETTERS.index(c) for c in (*letters, "</s>")]] for letters in spellings]
    x, lengths = cuprnn.pad_sequence(embedded)
    _, state = cuprnn.infer(encoder, x, lengths=lengths)

    latest, steps = np.full(len(words), PHONEMES.index("<s>")), []
    for _ in range(MAX_PHONEMES):
        y, state = cuprnn.step(decoder, rest["dec_emb"][latest], state)
        latest = (y @ rest["fc_w"].T + rest["fc_b"]).argmax(axis=1)
        steps.append([PHONEMES[index] for index in latest])
    rows = [[*row, "</s>"] for row in zip(*steps, strict=True)]
    return [row[: row.index("</s>")] for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description="Pronounce English words with g2p-en's model.")
    parser.add_argument("checkpoint", help="checkpoint20.npz from the g2p-en package")
    parser.add_argument("words", nargs="+")
    args = parser.parse_args()
    try:
        pronunciations = pronounce(args.checkpoint, args.words)
    except (cuprnn.Error, OSError, ValueError) as error:
        raise SystemExit(f"Error: {error}") from None
    for word, phonemes in zip(args.words, pronunciations, strict=True):
        print(f"{word}: {' '.join(phonemes)}")


if __name__ == "__main__":
    main()
