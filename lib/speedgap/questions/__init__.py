"""The five forum models and their twins. Nothing else in the library imports them."""
