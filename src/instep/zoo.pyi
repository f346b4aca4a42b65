from instep.tools.zoo.config import Config as Config
from instep.tools.zoo.models import digits_cnn as digits_cnn
from instep.tools.zoo.models import mnist_cnn as mnist_cnn
from instep.tools.zoo.pretrained import load_pretrained as load_pretrained
from instep.tools.zoo.resnet import cifar_resnet as cifar_resnet
from instep.tools.zoo.resnet import imagenet_resnet as imagenet_resnet
from instep.tools.zoo.runner import run as run
