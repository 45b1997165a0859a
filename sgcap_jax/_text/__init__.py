"""Words: tokeniser, vocabulary and word vectors."""
