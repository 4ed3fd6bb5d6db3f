"""Batched tasks that mirror a library's Python envs, and that fall back to those envs where necessary."""
