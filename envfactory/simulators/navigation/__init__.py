"""Navigation simulators: Indoor, Habitat and Gibson.

Lengths are in metres, z points up, and yaw is measured anticlockwise from the x axis.
"""
