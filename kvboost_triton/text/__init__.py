"""Turns prompts into tokens and tokens into text, and constrains answers with grammars."""
