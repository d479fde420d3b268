"""The Lark grammars, and syntax trees whose nodes know their place in the text."""
