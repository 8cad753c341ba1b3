"""From what steps did to what the next will do. Nothing here touches a device."""
