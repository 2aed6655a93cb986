join: {left: orders, right: drivers, radius: 500m, within: 2m}
