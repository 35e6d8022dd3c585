# Exact fixed faces, clamped faces and periodicity; penalties for the rest.
name: auto
