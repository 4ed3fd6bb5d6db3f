"""ViZDoom. This file imports nothing, since envpool's Doom tasks use the launcher without ViZDoom."""
