"""Words: tokenisers, vocabularies, word vectors, and the parsing of captions."""
