"""MuJoCo tasks, and the engines that simulate them."""
