"""Loads a model: chooses its files, accounts for each tensor, and packs each matrix."""
